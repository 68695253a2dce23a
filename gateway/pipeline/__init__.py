"""Running a batch: call, split, mend, and route each outcome to its waiter."""

"""Seeded upstreams and loads, played in simulated time to test the adaptive controller."""

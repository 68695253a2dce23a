from gateway.batching.drift import AuditResult
from gateway.pipeline.audit_records import DRIFT_MS, MAX_SUBJECTS, AuditRecords, Subject

SUBJECT = Subject("default", "a", "m", "native", "embeddings", "")


def differ(records, times, now_ms, **options):
    return [records.add(SUBJECT, AuditResult.DIFFERED, now_ms, **options) for _ in range(times)]


def test_a_stop_lasts_ten_minutes_and_the_test_then_starts_afresh():
    records = AuditRecords()
    assert differ(records, 9, 0) == [False] * 8 + [True]
    assert not any(differ(records, 30, 1000))
    assert records.has_drifted(SUBJECT, DRIFT_MS - 1)
    assert not records.has_drifted(SUBJECT, DRIFT_MS)
    assert differ(records, 9, DRIFT_MS) == [False] * 8 + [True]


def test_drift_that_is_only_reported_stays_reported_while_it_lasts():
    records = AuditRecords()
    assert sum(differ(records, 9, 0, is_enforced=False)) == 1
    assert not any(differ(records, 9, DRIFT_MS - 1, is_enforced=False))
    assert records.has_drifted(SUBJECT, DRIFT_MS + 1)


def test_a_stop_that_is_in_use_outlasts_a_flood_of_other_subjects():
    records = AuditRecords()
    differ(records, 9, 0)
    for number in range(2 * MAX_SUBJECTS):
        records.add(SUBJECT._replace(tenant=str(number)), AuditResult.AGREED, 0)
        assert records.has_drifted(SUBJECT, 0)
    assert len(records.by_subject) == MAX_SUBJECTS

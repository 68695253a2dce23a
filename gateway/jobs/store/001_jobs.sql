-- Version 1 of the job store, for SQLite and PostgreSQL alike.
--
-- Times are Unix seconds. Ids come from store_info.next_id, and 0 in a reference means none, which
-- unlike NULL keeps an index in order on both databases. A held_bytes column is the row's part of
-- its tenant's held_bytes. No column holds a credential.

-- One row. Every release must be able to read its version.
CREATE TABLE store_info (
    version INTEGER NOT NULL,
    next_id BIGINT NOT NULL
);
INSERT INTO store_info (version, next_id) VALUES (1, 1);

CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    held_bytes BIGINT NOT NULL
);

-- A running gateway. Its one lease covers every row that has its id in worker_id.
CREATE TABLE workers (
    id BIGINT PRIMARY KEY,
    renewed_at DOUBLE PRECISION NOT NULL
);

CREATE TABLE files (
    id BIGINT PRIMARY KEY,
    -- NULL while it is being written, and once it has been deleted.
    public_id TEXT UNIQUE,
    owner TEXT NOT NULL,
    tenant TEXT NOT NULL,
    purpose TEXT NOT NULL,
    filename TEXT NOT NULL DEFAULT '',
    bytes BIGINT NOT NULL DEFAULT 0,
    held_bytes BIGINT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    -- NULL while a batch writes to it.
    expires_at DOUBLE PRECISION
);
CREATE INDEX files_by_owner ON files (owner, public_id);
CREATE INDEX files_by_expiry ON files (expires_at);

CREATE TABLE chunks (
    file_id BIGINT NOT NULL,
    start BIGINT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (file_id, start)
);

-- Lines that are sent with the same tenant, path and headers.
CREATE TABLE jobs (
    id BIGINT PRIMARY KEY,
    -- For deferred requests, a digest of the next four columns and their model. NULL for a batch.
    template_key TEXT UNIQUE,
    tenant TEXT NOT NULL,
    path TEXT NOT NULL,
    headers TEXT NOT NULL,
    mode TEXT NOT NULL,
    -- validating, in_progress, completed, failed, cancelled or expired.
    status TEXT NOT NULL,
    -- The status that it is being wound up to, and since when.
    ending TEXT,
    ending_at DOUBLE PRECISION,
    -- The worker that is validating it.
    worker_id BIGINT NOT NULL DEFAULT 0,
    total BIGINT NOT NULL DEFAULT 0,
    completed BIGINT NOT NULL DEFAULT 0,
    failed BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX jobs_by_status ON jobs (status, id);

-- The rest of a job that was made through the Batches API.
CREATE TABLE batches (
    job_id BIGINT PRIMARY KEY,
    public_id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    -- These two are JSON.
    metadata TEXT NOT NULL,
    errors TEXT NOT NULL DEFAULT '[]',
    -- Each file by its id, and by the public id that is shown even after its deletion.
    input_file_id BIGINT NOT NULL,
    input_file TEXT NOT NULL,
    output_file_id BIGINT NOT NULL,
    output_file TEXT,
    error_file_id BIGINT NOT NULL,
    error_file TEXT,
    output_ttl_s DOUBLE PRECISION NOT NULL,
    input_tokens BIGINT NOT NULL DEFAULT 0,
    cached_tokens BIGINT NOT NULL DEFAULT 0,
    output_tokens BIGINT NOT NULL DEFAULT 0,
    reasoning_tokens BIGINT NOT NULL DEFAULT 0,
    held_bytes BIGINT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL,
    started_at DOUBLE PRECISION,
    ended_at DOUBLE PRECISION
);
CREATE INDEX batches_by_owner ON batches (owner, public_id);
CREATE INDEX batches_by_end ON batches (ended_at);

-- Work that has no result yet. The transaction that stores a result deletes its line.
CREATE TABLE lines (
    id BIGINT PRIMARY KEY,
    job_id BIGINT NOT NULL,
    -- 0: it goes through the gateway's queue. -1: its job was stopped while a provider had it.
    provider_batch_id BIGINT NOT NULL,
    worker_id BIGINT NOT NULL DEFAULT 0,
    sort_key BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    -- A JSON string, or empty for a deferred request.
    custom_id BLOB NOT NULL
);
CREATE INDEX lines_by_job ON lines (job_id, provider_batch_id, worker_id, sort_key, id);
CREATE INDEX lines_by_worker ON lines (worker_id) WHERE worker_id > 0;
CREATE INDEX lines_by_provider_batch ON lines (provider_batch_id, id) WHERE provider_batch_id > 0;

-- Apart from its line, so that claiming a line does not rewrite it.
CREATE TABLE bodies (
    line_id BIGINT PRIMARY KEY,
    body BLOB NOT NULL
);

-- A deferred request, until its answer has been delivered or has expired.
CREATE TABLE requests (
    line_id BIGINT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    tenant TEXT NOT NULL,
    -- The connection that waits for it, and its worker. NULL and 0 once that has gone.
    caller TEXT UNIQUE,
    worker_id BIGINT NOT NULL,
    held_bytes BIGINT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    -- When it is to leave its provider batch for the queue. NULL once that no longer applies.
    deadline_at DOUBLE PRECISION,
    -- NULL until it has an answer.
    expires_at DOUBLE PRECISION
);
CREATE INDEX requests_by_fingerprint ON requests (fingerprint);
CREATE INDEX requests_by_worker ON requests (worker_id, expires_at);
CREATE INDEX requests_by_deadline ON requests (deadline_at);
CREATE INDEX requests_by_expiry ON requests (expires_at);

CREATE TABLE answers (
    line_id BIGINT PRIMARY KEY,
    status INTEGER NOT NULL,
    content_type TEXT NOT NULL,
    request_id TEXT NOT NULL,
    body BLOB NOT NULL
);

-- A batch that is, or is to be, at a provider.
CREATE TABLE provider_batches (
    id BIGINT PRIMARY KEY,
    -- A digest of the next seven columns.
    destination_key TEXT NOT NULL,
    upstream TEXT NOT NULL,
    api TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    model TEXT NOT NULL,
    headers TEXT NOT NULL,
    -- The one job and the one tenant that it is for. 0 and '' if it may be shared.
    job_id BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    -- gathering, ready, uploading, creating, running or cleaning.
    stage TEXT NOT NULL,
    worker_id BIGINT NOT NULL DEFAULT 0,
    -- When its next step is to be taken.
    due_at DOUBLE PRECISION NOT NULL,
    -- The time until which its lines use up their tenant's quota.
    quota_until DOUBLE PRECISION NOT NULL DEFAULT 0,
    -- What it has gathered.
    lines BIGINT NOT NULL DEFAULT 0,
    bytes BIGINT NOT NULL DEFAULT 0,
    items BIGINT NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    bisections INTEGER NOT NULL DEFAULT 0,
    stalls INTEGER NOT NULL DEFAULT 0,
    misses INTEGER NOT NULL DEFAULT 0,
    -- Its latest submission.
    account TEXT NOT NULL DEFAULT '',
    token TEXT NOT NULL DEFAULT '',
    submitted_at DOUBLE PRECISION NOT NULL DEFAULT 0,
    submitted_lines BIGINT NOT NULL DEFAULT 0,
    remote_file TEXT NOT NULL DEFAULT '',
    remote_id TEXT NOT NULL DEFAULT '',
    remote_results TEXT NOT NULL DEFAULT ''
);
CREATE INDEX provider_batches_by_destination ON provider_batches (destination_key, stage);
CREATE INDEX provider_batches_by_due ON provider_batches (due_at);

-- The providers' ids for the gateway's own files and batches, which no caller may use.
CREATE TABLE remote_ids (
    id TEXT PRIMARY KEY,
    expires_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX remote_ids_by_expiry ON remote_ids (expires_at);

-- Times are milliseconds since 1970. Columns marked JSON hold the daemon's own types.

-- One life of a job. A spec that is deleted and added again starts another.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    file TEXT NOT NULL,
    line INTEGER NOT NULL,
    -- The next four are of the last valid spec.
    model TEXT,
    definition TEXT, -- JSON
    inputs TEXT, -- a digest of what a build depends on
    serve TEXT, -- JSON; null builds only
    problems TEXT, -- JSON; why the spec is not valid now
    pins TEXT, -- JSON; by model, so that an edit that is taken back finds its commit again
    rebuilt_at INTEGER,
    created_at INTEGER NOT NULL,
    removed_at INTEGER
) STRICT;
CREATE UNIQUE INDEX jobs_by_name ON jobs (name) WHERE removed_at IS NULL;

CREATE TABLE engines (
    id TEXT PRIMARY KEY,
    recipe TEXT NOT NULL, -- JSON
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;

CREATE TABLE builds (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL REFERENCES jobs,
    goal TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('running', 'passed', 'failed', 'cancelled', 'outdated', 'interrupted')),
    error TEXT, -- JSON
    engine TEXT REFERENCES engines,
    report TEXT, -- JSON
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    retry_at INTEGER
) STRICT;
CREATE INDEX builds_by_job ON builds (job, id);

CREATE TABLE steps (
    id INTEGER PRIMARY KEY,
    build INTEGER NOT NULL REFERENCES builds ON DELETE CASCADE,
    name TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    seconds REAL,
    peak_memory_bytes INTEGER
) STRICT;
CREATE INDEX steps_by_build ON steps (build, id);

CREATE TABLE logs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL REFERENCES jobs,
    build INTEGER,
    at INTEGER NOT NULL,
    line TEXT NOT NULL
) STRICT;
CREATE INDEX logs_by_job ON logs (job, id);

-- A job's current release is its latest. The build has the engine and the passing report.
CREATE TABLE releases (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL REFERENCES jobs,
    build INTEGER NOT NULL REFERENCES builds,
    serve TEXT, -- JSON; null is not served
    created_at INTEGER NOT NULL
) STRICT;
CREATE INDEX releases_by_job ON releases (job, id);
CREATE INDEX releases_by_build ON releases (build);

-- Git as a source, webhooks in both directions, and rollback.

ALTER TABLE jobs ADD COLUMN settings TEXT; -- JSON; of the last valid spec
ALTER TABLE jobs ADD COLUMN spec_commit TEXT; -- the one that last changed the spec
ALTER TABLE jobs ADD COLUMN suspended INTEGER NOT NULL DEFAULT 0; -- by the command, not by the spec
ALTER TABLE jobs ADD COLUMN bars TEXT; -- JSON; what is not to be released until `resume`
ALTER TABLE jobs ADD COLUMN look_at INTEGER; -- when to look for a newer commit on the Hub
ALTER TABLE jobs ADD COLUMN pushes INTEGER NOT NULL DEFAULT 0; -- tells a look whether it has seen the last push
ALTER TABLE jobs ADD COLUMN told TEXT; -- JSON; what has been put into the outbox

ALTER TABLE builds ADD COLUMN spec_commit TEXT;
ALTER TABLE builds ADD COLUMN shape TEXT; -- a digest of what its spec said of the recipe
CREATE INDEX jobs_by_any_name ON jobs (name);

ALTER TABLE releases ADD COLUMN spec_commit TEXT;
ALTER TABLE releases ADD COLUMN cause TEXT NOT NULL DEFAULT 'spec' CHECK (cause IN ('spec', 'rollback', 'fallback'));

-- The commit that the jobs are from.
CREATE TABLE source (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    spec_commit TEXT
) STRICT;

-- Webhooks that came in, so that a repeat is known.
CREATE TABLE deliveries (
    sender TEXT NOT NULL,
    id TEXT NOT NULL,
    received_at INTEGER NOT NULL,
    PRIMARY KEY (sender, id)
) STRICT;
CREATE INDEX deliveries_by_time ON deliveries (received_at);

-- Webhooks and commit statuses that are yet to be delivered. A target's address is a secret, and not here.
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    target TEXT NOT NULL,
    stream TEXT NOT NULL, -- letters of one stream go in order
    body TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    due_at INTEGER NOT NULL DEFAULT 0,
    error TEXT
) STRICT;
CREATE INDEX outbox_by_stream ON outbox (target, stream, id);

-- Rollback by content, renames, and names that move between jobs.
-- What needs the engines' manifests is filled in by daemon/store/upgrade.rs, which also rewrites the holds in `bars`.

ALTER TABLE jobs ADD COLUMN leaving INTEGER NOT NULL DEFAULT 0; -- its spec is gone, but a name of it waits for another job
ALTER TABLE jobs ADD COLUMN name_waits INTEGER NOT NULL DEFAULT 0; -- it was renamed for a model that is not released yet
ALTER TABLE jobs ADD COLUMN broken_aliases TEXT; -- JSON; those that a broken spec seems to give

ALTER TABLE builds ADD COLUMN inputs TEXT; -- the job's, when it began
ALTER TABLE builds ADD COLUMN content TEXT; -- JSON; digests of what a passed build would serve
ALTER TABLE builds ADD COLUMN refutation TEXT; -- JSON; how a later gate showed a passed build to be a wrong model
-- With the next two, a damaged engine is built again. Only the latest builds and releases keep them.
ALTER TABLE builds ADD COLUMN pins TEXT; -- JSON
ALTER TABLE builds ADD COLUMN definition TEXT; -- JSON
CREATE INDEX builds_without_content ON builds (id) WHERE state = 'passed' AND content IS NULL;

ALTER TABLE releases ADD COLUMN reason TEXT; -- why a fallback left a release that could not be served

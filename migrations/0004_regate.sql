-- A release from before an upgrade is gated again while it is served.

ALTER TABLE builds ADD COLUMN regated_on TEXT; -- the last runtime whose gate a passed build has passed again

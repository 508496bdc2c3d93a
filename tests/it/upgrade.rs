//! A state folder of an earlier format opens whole.

use crate::support::*;

/// Takes out all that the second migration and its version of the daemon have added.
const BACK_TO_FIRST_FORMAT: &str = "
    DELETE FROM _sqlx_migrations WHERE version > 1;
    DROP TABLE source; DROP TABLE deliveries; DROP TABLE outbox; DROP INDEX jobs_by_any_name;
    ALTER TABLE jobs DROP settings; ALTER TABLE jobs DROP spec_commit; ALTER TABLE jobs DROP suspended;
    ALTER TABLE jobs DROP bars; ALTER TABLE jobs DROP look_at; ALTER TABLE jobs DROP pushes; ALTER TABLE jobs DROP told;
    ALTER TABLE builds DROP spec_commit; ALTER TABLE builds DROP shape;
    ALTER TABLE releases DROP spec_commit; ALTER TABLE releases DROP cause;
    UPDATE builds SET report = json_remove(report, '$.spec_commit', '$.eval', '$.serve_memory_bytes', '$.text_sha256');
    UPDATE jobs SET definition = json_remove(definition, '$.cases', '$.spec.extends', '$.spec.labels', '$.spec.suspend',
        '$.spec.model.follow', '$.spec.model.engine');
";

#[test]
fn releases_of_the_first_format_are_served_and_can_be_rolled_back() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    daemon.ready("tiny");
    parrot::saying("JO~").save(home.path("model"));
    let before = daemon.ready("tiny");
    drop(daemon);
    home.sql(BACK_TO_FIRST_FORMAT);

    let daemon = home.daemon();
    assert_eq!(
        (&daemon.ready("tiny")["build"], daemon.chat("tiny").said()),
        (&before["build"], "JO~".into())
    );
    daemon.cli(&["rollback", "tiny"]).ok();
    parrot::saying("ZY#").save(home.path("model"));
    daemon.wait("tiny").fails(1, &["a rollback"]);
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}

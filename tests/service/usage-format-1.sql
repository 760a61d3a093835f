-- A usage file as format 1 wrote it. Every later release must open it, so this never changes.
PRAGMA application_id = 1330856772;
PRAGMA user_version = 1;
CREATE TABLE usage (
    day TEXT, caller TEXT, model TEXT,
    requests INTEGER, estimated_requests INTEGER, prompt_tokens INTEGER, output_tokens INTEGER,
    gpu_seconds REAL, wait_seconds REAL, cost REAL,
    PRIMARY KEY (day, caller, model)
) WITHOUT ROWID;
CREATE TABLE quotas (
    day TEXT, rule TEXT, unit TEXT, key TEXT, used REAL,
    PRIMARY KEY (day, rule, unit, key)
) WITHOUT ROWID;
INSERT INTO usage VALUES ('2027-01-02', 'alice', 'qwen3:32b', 3, 1, 1200, 340, 11.5, 2.25, 0.0003);
INSERT INTO quotas VALUES ('2027-01-02', 'global', 'requests', 'caller:alice', 3);

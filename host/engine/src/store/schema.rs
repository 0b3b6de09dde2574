//! The store's tables. `user_version` counts the steps that a store has taken.

/// "Hstl", so that another program's database is never migrated.
pub const APPLICATION_ID: i64 = 0x4873_746c;

/// A released step never changes: add another. Times are milliseconds since 1970, unless noted.
pub const STEPS: &[&str] = &[
    "
    -- JSON, but for token, hardware and boot. The code that reads a fact says what it holds.
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
    INSERT INTO facts VALUES ('token', lower(hex(randomblob(4))));

    CREATE TABLE leases (
        id       INTEGER PRIMARY KEY,
        uid      INTEGER NOT NULL,
        user     TEXT NOT NULL,
        request  TEXT NOT NULL,  -- JSON
        within   INTEGER,
        key      TEXT,
        created  INTEGER NOT NULL,
        gives_up INTEGER,        -- milliseconds since boot
        devices  TEXT,           -- JSON; set together with reason and granted
        reason   TEXT,
        granted  INTEGER,
        outcome  TEXT,           -- set when it starts releasing
        ended    INTEGER,        -- set when its devices are free
        ready    INTEGER,        -- 0 while its devices are being prepared
        detail   TEXT,
        terms    TEXT NOT NULL,  -- JSON
        ends     INTEGER,        -- its time limit, in milliseconds since boot
        passed   INTEGER         -- 1 if it went before a waiter on the strength of that
    ) STRICT;
    CREATE INDEX live_leases ON leases (id) WHERE ended IS NULL;
    CREATE INDEX ended_leases ON leases (ended) WHERE ended IS NOT NULL;

    -- A job is written before its cgroup is made, so that a crash leaks none.
    CREATE TABLE jobs (
        lease  INTEGER PRIMARY KEY,
        record TEXT NOT NULL,    -- JSON
        joined INTEGER NOT NULL  -- 0 until the lease has taken it on
    ) STRICT;

    -- What a lease has used of each device, in seconds. No row means that it was never measured.
    CREATE TABLE uses (
        lease    INTEGER NOT NULL,
        device   TEXT NOT NULL,
        used     REAL NOT NULL,  -- utilisation over time
        measured REAL NOT NULL,  -- for how long utilisation was known
        PRIMARY KEY (lease, device)
    ) STRICT, WITHOUT ROWID;

    -- What each user's ended leases count for in each queue.
    CREATE TABLE past_use (
        queue TEXT NOT NULL,
        uid   INTEGER NOT NULL,
        past  TEXT NOT NULL,     -- JSON
        PRIMARY KEY (queue, uid)
    ) STRICT, WITHOUT ROWID;

    -- What each plugin last found in this boot.
    CREATE TABLE findings (plugin TEXT PRIMARY KEY, findings TEXT NOT NULL) STRICT;

    CREATE TABLE judgements (
        device    TEXT NOT NULL,
        source    TEXT NOT NULL,
        judgement TEXT NOT NULL,  -- JSON
        PRIMARY KEY (device, source)
    ) STRICT;

    -- The newest is never deleted, so no id is used twice.
    CREATE TABLE events (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, event TEXT NOT NULL) STRICT;
",
    "
    -- One row, which every commit replaces. `log.rs` finds it in the files by its mark.
    CREATE TABLE stamp (mark BLOB NOT NULL, previous BLOB NOT NULL, latest BLOB NOT NULL) STRICT;
    INSERT INTO stamp VALUES (x'ff7374616d70fffe', zeroblob(8), randomblob(8));
",
    "
    -- How the job's first process ended. Both are null if that is unknown.
    ALTER TABLE leases ADD COLUMN exit_code INTEGER;
    ALTER TABLE leases ADD COLUMN signal INTEGER;
    ALTER TABLE uses ADD COLUMN peak_memory INTEGER;  -- bytes

    -- What one `hostler submit` asked for: a job, or an array of jobs.
    CREATE TABLE submissions (
        id      INTEGER PRIMARY KEY,
        uid     INTEGER NOT NULL,
        created INTEGER NOT NULL,
        plan    TEXT NOT NULL,  -- JSON
        closed  INTEGER         -- set once its runner has heard that every job has ended
    ) STRICT;
    CREATE INDEX submissions_by_closing ON submissions (closed);

    CREATE TABLE batch_jobs (
        id          INTEGER PRIMARY KEY,
        submission  INTEGER NOT NULL,
        array_index INTEGER,
        line        TEXT,     -- its line of the user's file
        state       TEXT NOT NULL,
        lease       INTEGER,  -- its current, last or next lease
        attempts    INTEGER NOT NULL DEFAULT 0,
        excused     INTEGER NOT NULL DEFAULT 0,  -- how many of those used up no retry
        cancelled   INTEGER NOT NULL DEFAULT 0,  -- 1 if it is to end with its present lease
        pid         INTEGER,
        reason      TEXT,
        error       TEXT,     -- why it could not start, which only its user may see
        exit_code   INTEGER,
        signal      INTEGER,
        started     INTEGER,
        ended       INTEGER
    ) STRICT;
    CREATE INDEX batch_jobs_by_submission ON batch_jobs (submission, array_index);
    CREATE INDEX unsuccessful_batch_jobs ON batch_jobs (submission)
        WHERE ended IS NOT NULL AND state != 'succeeded';
    CREATE INDEX batch_jobs_by_end ON batch_jobs (ended);
",
    "
    ALTER TABLE batch_jobs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE batch_jobs ADD COLUMN front INTEGER NOT NULL DEFAULT 0;  -- 1 if an admin moved it
    ALTER TABLE batch_jobs ADD COLUMN place INTEGER;  -- its place in the queue, if not its id
    ALTER TABLE batch_jobs ADD COLUMN preemptions INTEGER NOT NULL DEFAULT 0;
",
];

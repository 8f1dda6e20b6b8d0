-- prof's tables, version 1. A later version gets tables of its own.

-- A row holds what the threads of one name, with one set of labels, did in one batch and minute.
-- A batch that is sent again repeats its keys, so its rows count once under FINAL.
CREATE TABLE IF NOT EXISTS prof_v1_samples (
    time DateTime('UTC') CODEC(Delta, ZSTD(1)),
    event LowCardinality(String),
    labels Array(String) CODEC(ZSTD(3)),
    thread String CODEC(ZSTD(1)),
    batch UInt64 CODEC(ZSTD(1)),
    stacks Array(UInt64) CODEC(ZSTD(3)),
    counts Array(UInt32) CODEC(ZSTD(1)),
    weights Array(UInt64) CODEC(ZSTD(1)),
    INDEX by_label labels TYPE bloom_filter GRANULARITY 1
) ENGINE = ReplacingMergeTree
PARTITION BY toDate(time)
ORDER BY (toStartOfHour(time), event, labels, thread, time, batch)
TTL time + INTERVAL 30 DAY
SETTINGS ttl_only_drop_parts = 1, index_granularity = 1024;

-- Frames are innermost first. An agent sends what it still uses again each day, so these two tables
-- must keep their rows three days longer than the samples' does.
CREATE TABLE IF NOT EXISTS prof_v1_stacks (
    id UInt64,
    seen DateTime('UTC') CODEC(ZSTD(1)),
    ending UInt8,
    frames Array(UInt64) CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree(seen)
ORDER BY id
TTL seen + INTERVAL 33 DAY
SETTINGS index_granularity = 1024;

CREATE TABLE IF NOT EXISTS prof_v1_frames (
    id UInt64,
    seen DateTime('UTC') CODEC(ZSTD(1)),
    kind LowCardinality(String),
    file String CODEC(ZSTD(3)),
    name String CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree(seen)
ORDER BY id
TTL seen + INTERVAL 33 DAY
SETTINGS index_granularity = 1024;

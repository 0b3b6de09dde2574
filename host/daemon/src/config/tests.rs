use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Config, ConfigFiles, keys};

const REFERENCE: &str = include_str!("../../../../docs/reference/configuration.md");

/// Key, default and restart, from each row under "Keys".
fn documented() -> Vec<[&'static str; 3]> {
    let section = REFERENCE.split("\n## ").find(|section| section.starts_with("Keys\n")).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let cells = |row: &'static str| Vec::from_iter(row.split('|').skip(1).map(str::trim));
    rows.map(cells).map(|cells| [cells[0].trim_matches('`'), cells[1], cells[2]]).collect()
}

fn parse(text: &str) -> Result<Config, hostler_engine::Error> {
    ConfigFiles::alone("f".as_ref(), text).parse()
}

fn error_of(text: &str) -> String {
    parse(text).unwrap_err().to_string()
}

#[test]
fn reference_lists_every_key_once_and_no_other() {
    let listed = BTreeSet::from_iter(documented().iter().map(|[key, ..]| key.to_string()));
    let real = BTreeSet::from_iter(keys::all().iter().map(|key| key.join(".")));
    let odd = Vec::from_iter(listed.symmetric_difference(&real));
    assert!(odd.is_empty(), "only one of docs/reference/configuration.md and the code has {odd:?}");
    assert_eq!(listed.len(), documented().len());
}

#[test]
fn reference_gives_every_default() {
    for [key, default, _] in documented() {
        if let (Some((table, _)), "required") = (key.rsplit_once('.'), default) {
            assert!(error_of(&format!("[{table}]")).contains("missing field"), "{key}");
            continue;
        }
        // Anything but a value in backquotes says that it is unset.
        let value: Value = match default.strip_prefix('`').and_then(|d| d.strip_suffix('`')) {
            Some(value) => json!(value.parse::<toml::Value>().unwrap()),
            None => Value::Null,
        };
        let (table, name) = key.rsplit_once('.').unwrap_or(("", key));
        let config = |inner: Value| {
            let nest = |inner, name: &str| json!({ name: inner });
            let document = table.rsplit_terminator('.').fold(inner, nest);
            serde_json::from_value::<Config>(document).unwrap_or_else(|e| panic!("{key}: {e}"))
        };
        let stated = config(json!({ name: value }));
        assert_eq!(stated, config(json!({})), "{key}");
        let turns_on = hostler_api::FrontEnd::from_word(table).is_some();
        assert!(key.contains(keys::NAME) || turns_on || stated == Config::default(), "{key}");
    }
}

#[test]
fn reference_says_which_keys_need_a_restart() {
    let marked = documented().into_iter().filter(|[.., restart]| !restart.is_empty());
    let marked = BTreeSet::from_iter(marked.map(|[key, ..]| key.to_owned()));
    assert_eq!(marked, Config::default().fixed().into_keys().collect());
}

#[test]
fn unknown_key_gets_the_nearest_known_one() {
    for (text, advice) in [
        ("sokcet = 'x'", "`socket`"),
        ("admin_group = 'x'", "`admin-group`"),
        ("[leases]\nKillAfter = '1s'", "`kill-after`"),
        ("[fense]\nmode = 'off'", "`fence`"),
        ("[health]\nkill_after = '1s'", "`kill-after` in [leases]"),
        ("[fence]\nadmin-group = 'x'", "`admin-group`, above the first [table]"),
        ("mode = 'off'", "`mode` in [fence] or `mode` in [isolation]"),
        ("'fence.cgroups' = []", "`cgroups` in [fence]"),
        ("[plugins.acme.limits]\nwall_ms = 1", "`wall-ms`"),
        ("[plugins.acme]\ncpu-ms = 1", "`cpu-ms` in [plugins.NAME.limits]"),
    ] {
        let message = error_of(text);
        assert!(message.contains(&format!("did you mean {advice}")), "{message}");
    }
    assert!(error_of("[nvml]\nzzz = 1").ends_with("the keys here are library"));
}

#[test]
fn key_that_many_other_tables_have_gets_advice_for_this_table() {
    assert!(error_of("queues.default.devices = [0]").contains("write `maximum = { gpu = 4 }`"));
    assert!(error_of("idle.devices = [0]").contains("the keys here are window, "));
}

#[test]
fn mistake_in_a_target_is_named_and_never_shows_its_url() {
    for (text, cause) in [
        ("notify = 'https://a/secret'", "notify: invalid type"),
        ("notify.url = 'https://a/secret'", "like [notify.chat]"),
        ("notify.a.webhook = 'https://a/secret'", "unknown key notify.a.webhook"),
        ("notify.a.url = 'a/secret'", "begins with https:// or http://"),
        ("notify.a.url = 'file:///secret'", "begins with https:// or http://"),
        ("notify.a.url = \"https://a/\\nsecret\"", "a line break"),
        ("notify.a.program = 'https://a/secret'", "give a webhook's address as `url`"),
        ("notify.a.events = ['https://a/secret']", "expected one of `fault`, `idle`"),
        ("notify.a = { url = 'https://a/secret', program = 'p' }", "give only one of"),
        ("notify.a = { url = 'https://a/secret', events = [] }", "notify.a.events: it is empty"),
        ("notify.a = { url = 'https://a/secret', retry = '0s' }", "notify.a.retry: it must be"),
        ("notify.'https://a/secret'.program = 'p'", "a name has 1 to 64"),
        ("notify.a.program = '~/p'", "notify.a.program: only a shell"),
        ("notify.a = { program = 'p', environment = 'A=secret' }", "string, expected a map"),
        ("[notify.a]", "with `url`, `url-file` or `program`"),
    ] {
        let message = error_of(text);
        assert!(message.contains(cause) && !message.contains("secret"), "{message}");
    }
}

#[test]
fn space_or_quote_that_only_looks_right_is_named() {
    assert!(error_of("\nlisten\u{a0}= 'x'").contains("the line has U+00A0"));
    assert!(error_of("admin-group = \u{201c}x\u{201d}").contains("the line has U+201C"));
}

#[test]
fn every_kind_of_mistake_has_its_line() {
    for (text, start) in [
        ("\n[health\n", "2: "),
        ("[health]\nevict = true\nevict = false", "3: duplicate key"),
        ("[health]\n\nevict = 'yes'", "3: health.evict: invalid type"),
        ("[health]\n\nclean-checks = 0", "3: health.clean-checks: invalid value"),
        ("[health]\n\ninterval = 'soon'", "3: health.interval: "),
        ("[health]\r\n\r\ninterval = '1ms'", "3: health.interval: it must be between 10ms and"),
        ("\nleases = { kill-after = '2d' }", "2: leases.kill-after: it must be between"),
        (
            "[preemption]\ngrace = '1h'\nmax-grace = '1m'",
            "3: preemption.max-grace: it must be between 1h and 1d",
        ),
        ("[fence]\ncgroups = [\n'a',\n'..',\n]", "4: fence.cgroups: \"..\" is not"),
        ("isolation.mode = 'advisory'\nfence.mode = 'enforce'", "2: fence.mode: cannot put up"),
        ("[plugins.acme]\n\nsha256 = 'abc'", "3: plugins.acme.sha256: "),
        ("[devices]\n\nexclude = [true]", "3: devices.exclude: true is no device"),
        ("zz = 1\naa = 1", "1: unknown key zz"),
    ] {
        let message = error_of(text);
        assert!(message.starts_with(&format!("f, line {start}")), "{message}");
    }
}

#[test]
fn path_for_a_shell_or_a_value_for_a_table_is_named() {
    assert_eq!(error_of("\nstate-dir = ''"), "f, line 2: state-dir: it is empty");
    assert!(error_of("[containers]\nspec-dir = '~/cdi'").contains("2: containers.spec-dir: only"));
    for text in ["containers = true", "[[containers]]"] {
        assert_eq!(
            error_of(text),
            "f, line 1: containers: it is one table, written as [containers]"
        );
    }
}

#[test]
fn long_value_is_quoted_only_in_part() {
    let message = error_of(&format!("health.interval = '{}'", "€".repeat(5000)));
    assert!(message.len() < 1000 && message.ends_with("or 2-00:00:00"), "{message}");
}

#[test]
fn time_whose_parts_overflow_is_refused_at_its_line() {
    for key in ["health.interval", "queues.a.max-time", "yarn.wait"] {
        let message = error_of(&format!("\n{key} = '18446744073709551615s 1000ms'"));
        assert!(message.starts_with(&format!("f, line 2: {key}: cannot read")), "{message}");
    }
}

#[test]
fn name_that_could_match_nothing_is_refused_with_its_cause() {
    for (text, start) in [
        ("[kubernetes]\ndevices = [4,\n'0-3']", r#"3: kubernetes.devices: "0-3" is a range"#),
        ("devices.exclude = ['gpu:0 – 3']", r#"1: devices.exclude: "gpu:0 – 3" is a range"#),
        ("devices.allow = ['0,1']", r#"1: devices.allow: "0,1" is a list"#),
        ("sharing.devices = ['all']", r#"1: sharing.devices: "all" names no device"#),
        ("[kubernetes.replicas]\n4 = 2\n'0..3' = 2", r#"3: kubernetes.replicas: "0..3" is a"#),
        ("\n[device-labels.0-3]\na = 1", r#"2: device-labels: "0-3" is a range"#),
        ("listen-names = ['a.example:9477']", r#"1: listen-names: "a.example:9477" is more"#),
    ] {
        let message = error_of(text);
        assert!(message.starts_with(&format!("f, line {start}")), "{message}");
    }
    parse("devices.exclude = ['fpga-0', 'GPU-12-34', '0000:01:00.0-1', 'nvidia.com/mig-1g.5gb']")
        .unwrap();
}

#[test]
fn uid_needs_no_quotes_in_any_list_of_users() {
    for key in ["idle.exempt-users", "fence.exempt-users", "yarn.users", "queues.a.users"] {
        let list = |uid| parse(&format!("{key} = [{uid}]")).unwrap();
        assert_eq!(list("1000"), list("'1000'"));
    }
}

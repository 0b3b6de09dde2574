//! `hostler plugin list`.

use std::time::Duration;

use hostler_api::{Client, MissingProgram, Plugin};
use hostler_core::printable;

use crate::output::{self, or_dash};

pub async fn list(mut client: Client, json: bool) -> anyhow::Result<()> {
    let plugins = client.plugins().await?;
    if json {
        return output::json(&plugins);
    }
    let heading =
        ["PLUGIN", "VERSION", "STATE", "DIGEST", "SIGNER", "CALLS", "MEAN", "MAX", "FILE"];
    let mut text = output::table(heading, plugins.iter().map(row))?;
    for plugin in &plugins {
        let is_not_in_error =
            |denied: &&String| plugin.error.as_ref().is_none_or(|error| !error.contains(*denied));
        for remark in plugin.error.iter().chain(plugin.denied.iter().filter(is_not_in_error)) {
            text += &format!("\n{}: {}\n", printable(&plugin.name), output::paragraph(remark));
        }
        for MissingProgram { problem, remedy, .. } in &plugin.missing_programs {
            let remark = output::paragraph(&format!("{problem}\n  help: {remedy}"));
            text += &format!("\n{}: {remark}\n", printable(&plugin.name));
        }
    }
    output::print(&text)
}

fn row(plugin: &Plugin) -> [String; 9] {
    let count: u64 = plugin.calls.iter().map(|calls| calls.count).sum();
    let total: u64 = plugin.calls.iter().map(|calls| calls.count * calls.mean_us).sum();
    let time = |micros| format!("{:.1?}", Duration::from_micros(micros));
    [
        plugin.name.clone(),
        or_dash(plugin.version.as_ref()),
        plugin.state.to_string(),
        or_dash(plugin.digest.as_ref().and_then(|digest| digest.get(..12))),
        output::joined_or_dash(plugin.signed_by.clone(), ","),
        count.to_string(),
        or_dash(total.checked_div(count).map(time)),
        or_dash(plugin.calls.iter().map(|calls| calls.max_us).max().map(time)),
        plugin.file.clone().unwrap_or_else(|| "bundled".into()),
    ]
}

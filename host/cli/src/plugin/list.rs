//! `hostler plugin list`.

use std::path::Path;

use hostler_api::{Client, Plugin};

use crate::output;

pub async fn list(socket: &Path, json: bool) -> anyhow::Result<()> {
    let plugins: Vec<Plugin> = Client::new(socket).get("/v1/plugins").await?;
    if json {
        return output::json(&plugins);
    }
    let row = |plugin: &Plugin| [plugin.name.clone(), plugin.error.clone().unwrap_or_default()];
    output::print(&output::table(["PLUGIN", "ERROR"], plugins.iter().map(row))?)
}

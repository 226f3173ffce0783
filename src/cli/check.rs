//! `idemproxy check`.

use std::io::Write;

use crate::{base::BoxError, config::Config, policy::Mode};

pub fn print(config: &Config, out: &mut impl Write) -> Result<(), BoxError> {
    let settings = &config.settings;
    writeln!(out, "# {} forwards to {}", settings.server.listen, settings.origin)?;
    writeln!(out, "# The store is {}", config.location)?;
    for route in &config.tables {
        let header = if route.patterns.is_some() { "[[route]]" } else { "[defaults]" };
        writeln!(out, "\n{header}")?;
        for (name, value) in toml::Table::try_from(route)? {
            match value {
                _ if route.mode == Mode::Off && name != "mode" && name != "match" => {}
                toml::Value::Table(group) if name != "unique" => {
                    for (setting, value) in group {
                        writeln!(out, "{name}.{setting} = {value}")?;
                    }
                }
                value => writeln!(out, "{name} = {value}")?,
            }
        }
    }
    Ok(())
}

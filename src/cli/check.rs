//! `idemproxy check`.

use std::io::Write;

use crate::{
    BoxError,
    config::{Config, Mode},
};

pub fn print(config: &Config, out: &mut impl Write) -> Result<(), BoxError> {
    let settings = &config.settings;
    writeln!(out, "# {} forwards to {}", settings.server.listen, settings.origin)?;
    writeln!(out, "# The store is {}", config.location)?;
    for route in config.routes.iter() {
        match route.label.as_str() {
            "default" => writeln!(out, "\n[defaults]")?,
            label => writeln!(out, "\n[[route]]\nmatch = {}", toml::Value::from(label))?,
        }
        for (name, value) in toml::Table::try_from(&route.policy)? {
            match value {
                _ if route.policy.mode == Mode::Off && name != "mode" => {}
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

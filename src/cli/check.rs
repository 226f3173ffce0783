//! `idemproxy check`.

use std::{io, io::Write};

use crate::{base::BoxError, config::Config, policy::Mode};

const EDITION_ADVICE: &str = "Recommended: compare.edition = 2, so that keyless writes which differ get records of their own. \
    A retry across that change may run again.";

pub fn print(config: &Config, out: &mut impl Write) -> Result<(), BoxError> {
    let settings = &config.settings;
    for warning in config.warnings() {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    writeln!(out, "# {} forwards to {}", settings.server.listen, settings.origin)?;
    writeln!(out, "# The store is {}", config.location)?;
    for route in &config.tables {
        let header = if route.patterns.is_some() { "[[route]]" } else { "[defaults]" };
        writeln!(out, "\n{header}")?;
        if route.mode != Mode::Off && route.dedupe_by.is_some() && route.compare.edition == 1 {
            writeln!(out, "# {EDITION_ADVICE}")?;
        }
        for (name, value) in toml::Table::try_from(route)? {
            match value {
                _ if route.mode == Mode::Off && name != "mode" && name != "match" => {}
                toml::Value::Table(group) if name != "unique" && name != "when" => {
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

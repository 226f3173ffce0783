//! Named sets of ordinary settings. Once released, a preset keeps its meaning.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preset {
    Payment,
    Webhook,
    Form,
    Soap,
    Graphql,
    Jsonrpc,
}

/// In TOML.
pub fn settings(name: &str) -> Option<&'static str> {
    Some(match &*name.trim().to_lowercase() {
        "payment" => include_str!("presets/payment.toml"),
        "webhook" => include_str!("presets/webhook.toml"),
        "form" => include_str!("presets/form.toml"),
        "soap" => include_str!("presets/soap.toml"),
        "graphql" => include_str!("presets/graphql.toml"),
        "jsonrpc" => include_str!("presets/jsonrpc.toml"),
        _ => return None,
    })
}

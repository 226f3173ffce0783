//! Settings that are legal, but may not do what their author expects.

use super::Config;
use crate::policy::{Mode, Policy};

impl Config {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for route in self.routes.iter().filter(|route| route.policy.mode != Mode::Off) {
            let Policy { recovery, caller, .. } = &route.policy;
            let mut warn = |applies: bool, text: &str| {
                warnings.extend(applies.then(|| format!("{}: {text}", route.label)))
            };
            warn(
                recovery.background
                    && !caller.has_one_caller()
                    && self.settings.store.encryption_keys.is_empty(),
                "recovery.background looks up no write that has credentials, since they are kept only with store.encryption_keys",
            );
        }
        warnings
    }
}

//! Settings that are legal, but may not do what their author expects.

use std::time::Duration;

use http::Method;

use super::Config;
use crate::policy::{Edition, Mode, Policy};

impl Config {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for route in self.routes.iter().filter(|route| route.policy.mode != Mode::Off) {
            let Policy { recovery, caller, dedupe_by, compare, response, .. } = &route.policy;
            let mut warn = |applies: bool, text: &str| {
                warnings.extend(applies.then(|| format!("{}: {text}", route.label)))
            };
            let is_whole_request = dedupe_by.as_ref().is_some_and(|it| it.0.is_empty());
            let sets_a_value = route
                .pattern
                .as_ref()
                .is_none_or(|it| [Method::PUT, Method::PATCH].contains(&it.method));
            warn(
                is_whole_request && sets_a_value && !compare.visitor,
                "dedupe_by = \"request\" on a PUT or PATCH drops a write that sets a value back to what it was",
            );
            warn(
                dedupe_by.is_some() && compare.edition == Edition::First,
                "compare.edition = 2 is recommended with dedupe_by: without it, XML fields are not read and some different writes are refused; a retry across that change may run again",
            );
            warn(
                recovery
                    .lookup
                    .as_ref()
                    .is_some_and(|it| it.select.is_some() && it.verify.is_empty()),
                "recovery.lookup has no `verify`; an API that ignores its filter would have another write's result stored",
            );
            warn(
                recovery.lookup.as_ref().is_some_and(|it| it.get.placeholders().count() == 0),
                "recovery.lookup has no placeholder, so it finds the same for every write",
            );
            warn(
                recovery.may_resend() && recovery.resend_after < Duration::from_secs(1),
                "recovery.resend_after is so short that a write may be resent while the backend is still working on it",
            );
            warn(
                response.replay_cookies && caller.has_one_caller() && !compare.visitor,
                "response.replay_cookies with one caller hands a session's cookies to whoever repeats the request",
            );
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

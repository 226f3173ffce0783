//! Takes up new routes and certificates while the proxy runs.

use std::{sync::Arc, time::Duration};

use tokio::{signal::unix::Signal, task::spawn_blocking, time::timeout};
use tracing::{error, info, warn};

use super::{App, listener::Listener};
use crate::{
    base::{BoxError, tls},
    config::{Config, Settings, Sources, Tls},
    policy::Mode,
    proxy::Proxy,
    request::Routes,
};

const CERTIFICATE_INTERVAL: Duration = Duration::from_secs(1);

/// Reloads the file on SIGHUP, and the certificate whenever its files change. Never returns.
pub async fn watch(
    app: Arc<App>,
    listener: Arc<Listener<Arc<Proxy>>>,
    sources: Sources,
    mut hangup: Signal,
) {
    let (mut files, mut contents) = (app.settings.server.tls.clone(), None);
    let (mut is_file_good, mut is_certificate_good) = (true, true);
    loop {
        app.proxy.metrics.reload_success.set((is_file_good && is_certificate_good).into());
        if timeout(CERTIFICATE_INTERVAL, hangup.recv()).await.is_ok() {
            let reloaded = reload(&app, sources.clone()).await;
            is_file_good = reloaded.is_ok();
            match reloaded {
                Ok(tls) => files = files.map(|old| tls.unwrap_or(old)),
                Err(error) => error!(%error, "the reload failed; keeping the old settings"),
            }
        }
        let Some(files) = &files else { continue };
        // Contents and not times, since Kubernetes replaces a mounted Secret by moving a link.
        let read = |Tls { cert, key }| move || [cert, key].map(|path| tls::read(&path));
        let latest = spawn_blocking(read(files.clone())).await.ok();
        if latest != contents {
            let is_change = std::mem::replace(&mut contents, latest).is_some();
            let acceptor = tls::server(&files.into());
            is_certificate_good = acceptor.is_ok();
            match acceptor.map(|new| listener.tls.store(Some(Arc::new(new)))) {
                Ok(()) if is_change => info!("reloaded the certificate"),
                Ok(()) => {}
                Err(error) => error!(error, "the new certificate is unusable; keeping the old one"),
            }
        }
    }
}

/// Returns where the certificate is now.
async fn reload(app: &App, sources: Sources) -> Result<Option<Tls>, BoxError> {
    let Config { settings, routes, .. } = spawn_blocking(move || Config::load(&sources)).await??;
    let old = app.proxy.routes.swap(Arc::new(routes));
    let readdressed = readdressed(&old, &app.proxy.routes.load());
    if !readdressed.is_empty()
        || (&settings.store.namespace, &settings.store.digest_key)
            != (&app.settings.store.namespace, &app.settings.store.digest_key)
    {
        warn!(
            routes = ?readdressed,
            "settings that address records have changed; a retry of an earlier write may not \
             find its record, and may run again"
        );
    }
    let sections = needing_restart(&app.settings, settings.clone());
    if !sections.is_empty() {
        warn!(?sections, "these changes take effect only after a restart");
    }
    info!("reloaded the routes");
    Ok(settings.server.tls)
}

/// The routes under which the same request may now have another record or fingerprint.
fn readdressed(old: &Routes, new: &Routes) -> Vec<String> {
    let mut labels = Vec::new();
    for route in old.iter().chain(new.iter()) {
        let [old, new] = [old, new].map(|routes| routes.covering(route));
        let is_changed = !old.policy.addresses_like(&new.policy) || !old.spells_like(new);
        if old.policy.mode == Mode::Enforce && is_changed && !labels.contains(&route.label) {
            labels.push(route.label.clone());
        }
    }
    labels
}

fn needing_restart(old: &Settings, mut new: Settings) -> Vec<&'static str> {
    if old.server.tls.is_some() && new.server.tls.is_some() {
        new.server.tls.clone_from(&old.server.tls);
    }
    let changes = [
        (old.server != new.server).then_some("server"),
        (old.admin != new.admin).then_some("admin"),
        (old.upstream != new.upstream).then_some("upstream"),
        (old.store != new.store).then_some("store"),
        (old.log != new.log).then_some("log"),
    ];
    changes.into_iter().flatten().collect()
}

//! The agent's token. It is renewed at every start and then daily, and lasts a year, so that a
//! cluster that was off for months gets its VIP back.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::agent::CREDENTIAL;
use kubetide_core::kube::ApiAccess;
use kubetide_core::render::kubeconfig::{Credential, Kubeconfig};
use kubetide_core::render::objects::agent::account;
use kubetide_core::{Problem, Secret};
use kubetide_drivers::api::{Api, ApiError};
use kubetide_drivers::files;
use serde_json::json;
use tokio::sync::watch;

use super::{Message, MessageSender, Topic};
use crate::execute::in_background;
use crate::observe::read_kubeconfig;

const LIFETIME: Duration = Duration::from_hours(365 * 24);
const LONGEST_PAUSE: Duration = Duration::from_hours(24);
const AFTER_FAILURE: Duration = Duration::from_secs(15);

/// A new token, and how long it lasts, which the API server may have cut short.
pub async fn request(api: &Api) -> Result<(Credential, Duration), ApiError> {
    let asked = json!({"spec": {"expirationSeconds": LIFETIME.as_secs()}});
    let status = &api.post(&format!("{}/token", account().url_path()), &asked).await?["status"];
    let Some(token) = status["token"].as_str() else {
        return Err(ApiError::Setup {
            what: "the new token".into(),
            reason: "the reply has none".into(),
        });
    };
    let expiry = status["expirationTimestamp"].as_str().and_then(|time| time.parse().ok());
    let lifetime = expiry.map(|expiry| Timestamp::now().duration_until(expiry).unsigned_abs());
    Ok((Credential::Bearer(Secret::new(token)), lifetime.unwrap_or_default()))
}

pub fn save(kubeconfig: &Kubeconfig) -> Result<(), Problem> {
    Ok(files::write(Path::new(CREDENTIAL), kubeconfig.to_yaml().expose(), 0o600)?)
}

pub(super) async fn keep_fresh(client: watch::Sender<Api>, sender: MessageSender) {
    loop {
        let renewed = renew(&client).await;
        let pause = renewed
            .as_ref()
            .map_or(AFTER_FAILURE, |lifetime| (*lifetime / 3).clamp(AFTER_FAILURE, LONGEST_PAUSE));
        let outcome = renewed.map(drop).map_err(|problem| problem.summary);
        let _ = sender.send(Message::Outcome(Topic::Credential, outcome));
        tokio::time::sleep(pause).await;
    }
}

async fn renew(client: &watch::Sender<Api>) -> Result<Duration, Problem> {
    let api = client.borrow().clone();
    let (token, lifetime) = request(&api).await?;
    let kubeconfig = read_kubeconfig(Path::new(CREDENTIAL))?.with_credential(token);
    // In use even if the disk is full.
    client.send_replace(Api::connect(&ApiAccess::text(kubeconfig.to_yaml())).await?);
    // A slow disk must not hold up the election.
    in_background(move || save(&kubeconfig)).await.map(|()| lifetime)
}

//! The proxy's own answers, shaped so that each protocol's clients raise their usual error.

use http::{HeaderMap, header::CONTENT_TYPE};
use serde_json::json;

use crate::{
    base::{
        headers::split_parameters,
        outcome::{Code, Refusal},
        xml::escape,
    },
    policy::{ErrorFormat, KNOWN, Policy},
    request::ParsedBody,
};

/// What an error must take over from its request.
#[derive(Default)]
pub struct Dialect {
    is_soap12: bool,
    /// A JSON-RPC request's, as JSON.
    id: Option<String>,
}

impl Dialect {
    pub fn of(policy: &Policy, request: &HeaderMap, body: Option<&ParsedBody>) -> Self {
        let is_soap12 = || {
            let (name, rest) = split_parameters(request.get(CONTENT_TYPE)?.as_bytes());
            // With attachments, it is a parameter of `multipart/related`.
            Some(
                name.eq_ignore_ascii_case(b"application/soap+xml")
                    || memchr::memmem::find(rest, b"soap+xml").is_some(),
            )
        };
        match policy.error_format {
            ErrorFormat::Soap => Self { is_soap12: is_soap12() == Some(true), id: None },
            ErrorFormat::Jsonrpc => {
                Self { is_soap12: false, id: body.and_then(|it| it.field(&KNOWN.id)?.to_json()) }
            }
            _ => Self::default(),
        }
    }
}

impl Refusal {
    /// The status, media type and body. `status` is the one that plain HTTP would have.
    pub(super) fn in_format(
        &self,
        format: ErrorFormat,
        dialect: &Dialect,
        status: u16,
    ) -> (u16, &'static str, String) {
        let (code, title, advice) = (self.code.as_str(), self.code.describe().title, self.advice());
        let detail =
            self.cause.as_ref().map_or(advice.to_string(), |cause| format!("{cause} {advice}"));
        let differs =
            self.differs.as_ref().map(|names| format!(" It differs in {}.", names.join(", ")));
        let message = format!("{code}: {title}.{} {detail}", differs.unwrap_or_default());
        // What passes if it is sent again unchanged is not the sender's fault.
        let is_senders = status < 500 && self.retry_after.is_none();
        match format {
            ErrorFormat::Problem => {
                let members = self.members(
                    json!({ "status": status, "title": title, "detail": detail, "code": code }),
                );
                (status, "application/problem+json", members)
            }
            ErrorFormat::Graphql => {
                let extensions = self.members(json!({ "code": code }));
                (
                    status,
                    "application/json",
                    format!(
                        r#"{{"errors":[{{"message":{},"extensions":{extensions}}}]}}"#,
                        json!(message)
                    ),
                )
            }
            // Many clients read no body under another status.
            ErrorFormat::Jsonrpc => {
                let (id, data) = (
                    dialect.id.as_deref().unwrap_or("null"),
                    self.members(json!({ "code": code, "status": status })),
                );
                let error =
                    format!(r#"{{"code":-32000,"message":{},"data":{data}}}"#, json!(message));
                (
                    200,
                    "application/json",
                    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#),
                )
            }
            ErrorFormat::Html => (status, "text/html; charset=utf-8", self.page()),
            ErrorFormat::Soap11 => self.soap11(is_senders, &message),
            ErrorFormat::Soap if !dialect.is_soap12 => self.soap11(is_senders, &message),
            ErrorFormat::Soap | ErrorFormat::Soap12 => self.soap12(is_senders, &message),
        }
    }

    /// Adds a duplicate's `id` by hand, so that it is passed on digit for digit.
    fn members(&self, mut object: serde_json::Value) -> String {
        if let Some(differs) = &self.differs {
            object["differs"] = json!(differs);
        }
        let mut text = object.to_string();
        if self.code == Code::DuplicateReference {
            text.pop();
            text += &format!(r#","id":{}}}"#, self.id.as_deref().unwrap_or("null"));
        }
        text
    }

    fn soap11(&self, is_senders: bool, message: &str) -> (u16, &'static str, String) {
        let (kind, message, detail) =
            (if is_senders { "Client" } else { "Server" }, escape(message), self.soap_detail());
        let fault = format!(
            "<faultcode>s:{kind}</faultcode><faultstring>{message}</faultstring><detail>{detail}</detail>"
        );
        (
            500,
            "text/xml; charset=utf-8",
            envelope("http://schemas.xmlsoap.org/soap/envelope/", &fault),
        )
    }

    fn soap12(&self, is_senders: bool, message: &str) -> (u16, &'static str, String) {
        let (status, kind) = if is_senders { (400, "Sender") } else { (500, "Receiver") };
        let (code, message, detail) = (self.code.as_str(), escape(message), self.soap_detail());
        let fault = format!(
            "<s:Code><s:Value>s:{kind}</s:Value><s:Subcode><s:Value>i:{code}</s:Value></s:Subcode></s:Code>\
             <s:Reason><s:Text xml:lang=\"en\">{message}</s:Text></s:Reason><s:Detail>{detail}</s:Detail>"
        );
        (
            status,
            "application/soap+xml; charset=utf-8",
            envelope("http://www.w3.org/2003/05/soap-envelope", &fault),
        )
    }

    fn soap_detail(&self) -> String {
        let id = self.id.as_ref().map(|_| format!("<i:id>{}</i:id>", escape(&self.id_text())));
        format!(
            "<i:error><i:code>{}</i:code>{}</i:error>",
            self.code.as_str(),
            id.unwrap_or_default()
        )
    }

    /// A visitor knows nothing of keys, and needs to know only whether to send the form again.
    fn page(&self) -> String {
        let (title, advice) = match self.code {
            Code::InProgress | Code::UpstreamTimeout => (
                "Still working on it",
                "Your request has arrived. Wait a moment, and check whether it went through before you send it again.",
            ),
            Code::OutcomeUnknown => {
                ("This may have gone through", "Check whether it did before you send it again.")
            }
            Code::KeyReused | Code::DuplicateReference => {
                ("This has been sent before", "Go back and reload the page to start afresh.")
            }
            Code::BodyTooLarge => ("This is too large to send", "Go back and try again with less."),
            _ if self.record.is_some() => (
                "This could not be sent now",
                "An earlier try may have gone through. Check before you send it again.",
            ),
            _ => ("This could not be sent", "Go back and try again in a moment."),
        };
        let reference = self.record.map(|record| format!(" {record}")).unwrap_or_default();
        format!(
            "<!DOCTYPE html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
             <title>{title}</title><h1>{title}</h1><p>{advice}</p><p><small>{}{reference}</small></p></html>\n",
            self.code.as_str()
        )
    }
}

fn envelope(namespace: &str, fault: &str) -> String {
    format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?>\
         <s:Envelope xmlns:s=\"{namespace}\" xmlns:i=\"urn:idemproxy\"><s:Body><s:Fault>{fault}</s:Fault></s:Body></s:Envelope>"
    )
}

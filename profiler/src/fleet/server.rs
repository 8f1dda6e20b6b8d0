//! A server that the user has named: its address, its secret, and requests to it.

use std::fmt;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use percent_encoding::percent_decode_str;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts};

use crate::https;
use crate::text::{printable, printable_path};

const MAX_SECRET_BYTES: u64 = 16 << 10;
const MAX_CERTIFICATES_BYTES: u64 = 4 << 20;
const MAX_COMPLAINT_BYTES: u64 = 400;

/// What differs between the kinds of server.
pub struct Kind {
    pub name: &'static str,
    pub example: &'static str,
    /// What may follow the `?` of its address.
    pub parameters: &'static [&'static str],
    /// Whose the secret is if the address names no user. Without one, the secret is a bearer token.
    pub default_user: Option<&'static str>,
}

/// How the user has said to reach a server.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub url: &'a str,
    pub password_file: Option<&'a Path>,
    pub ca_file: Option<&'a Path>,
}

pub struct Server {
    kind: &'static Kind,
    /// Without user, parameters or a last slash.
    base: String,
    user: Option<String>,
    parameters: Vec<(String, String)>,
    password_file: Option<PathBuf>,
    client: ureq::Agent,
}

/// An answer other than success.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    /// The start of its body. Safe to print.
    pub text: String,
}

#[derive(Default)]
pub struct Request<'a> {
    pub path: &'a str,
    pub parameters: &'a [(&'a str, &'a str)],
    pub headers: &'a [(&'a str, &'a str)],
    pub body: &'a [u8],
}

impl Kind {
    fn variable(&self) -> String {
        format!("PROF_{}_PASSWORD", self.name.to_uppercase())
    }

    fn secret_advice(&self) -> String {
        format!(
            "name a file that holds it with --{}-password-file, or set {}",
            self.name.to_lowercase(),
            self.variable()
        )
    }
}

impl Server {
    /// Makes no connection. No message quotes the address before it is known to hold no secret.
    pub fn new(kind: &'static Kind, access: Access, patience: Duration) -> Result<Self> {
        let Kind { name, example, .. } = kind;
        let malformed = || anyhow!("{name}'s address is no URL: write it as {example}");
        let exposed = || {
            anyhow!(
                "{name}'s address holds a password, which other users and logs would see: {}",
                kind.secret_advice()
            )
        };
        let (scheme, rest) = access.url.split_once("://").ok_or_else(malformed)?;
        // A password may have any character, so this comes before the URL is taken apart.
        ensure!(!rest.rsplit_once('@').is_some_and(|(before, _)| before.contains(':')), exposed());
        let uri: Uri = access.url.parse().map_err(|_| malformed())?;
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        let (user, place) =
            authority.rsplit_once('@').map_or((None, authority), |(user, place)| (Some(user), place));
        let host = uri.host().unwrap_or_default();
        let has_valid_port = place == host || uri.port_u16().is_some();
        ensure!(matches!(scheme, "http" | "https") && !host.is_empty() && has_valid_port, malformed());

        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut parameters = Vec::new();
        for pair in uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("password", _)) => bail!(exposed()),
                Some((key, value)) if kind.parameters.contains(&key) => {
                    parameters.push((key.to_owned(), decode(value)))
                }
                _ => bail!("{name}'s address has a parameter that prof does not know: write it as {example}"),
            }
        }
        let user = user.map(decode);
        ensure!(!user.as_ref().is_some_and(|user| user.contains(':')), exposed());

        let is_local = host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let ca_file =
            access.ca_file.map(PathBuf::from).or_else(|| from_environment("PROF_CA_FILE").map(PathBuf::from));
        let roots = ca_file.map_or(Ok(RootCerts::WebPki), |path| read_certificates(&path))?;
        // A redirect would take the data, and perhaps the secret, where the user has not sent them.
        let config = https::client(roots).max_redirects(0).timeout_global(Some(patience));
        let server = Self {
            kind,
            base: format!("{scheme}://{place}{}", uri.path().trim_end_matches('/')),
            user,
            parameters,
            password_file: access.password_file.map(PathBuf::from),
            client: if is_local { config.proxy(None) } else { config }.build().into(),
        };
        if server.secret()?.is_some() && scheme == "http" && !is_local {
            log::warn!("the password goes to {server} unencrypted: use https");
        }
        Ok(server)
    }

    pub fn parameter(&self, key: &str) -> Option<&str> {
        self.parameters.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }

    /// The file is read each time, so that a secret can be changed under a running agent.
    fn secret(&self) -> Result<Option<String>> {
        let Some(path) = &self.password_file else { return Ok(from_environment(&self.kind.variable())) };
        let read = || {
            let text =
                String::from_utf8(read_small(path, MAX_SECRET_BYTES)?).ok().context("it is not text")?;
            let secret = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            ensure!(
                !secret.is_empty() && !secret.contains(char::is_control),
                "it must hold the password on one line, and nothing else"
            );
            Ok(Some(secret.to_owned()))
        };
        read().with_context(|| {
            format!("cannot read {}'s password from {}", self.kind.name, printable_path(path))
        })
    }

    /// Gives the body of the answer. The error has a [`Refusal`] if there was one.
    pub fn post(
        &self,
        Request { path, parameters, headers, body }: Request,
        max_answer_bytes: u64,
    ) -> Result<Vec<u8>> {
        let mut request =
            self.client.post(format!("{}/{path}", self.base)).query_pairs(parameters.iter().copied());
        for &(name, value) in headers.iter().chain(&[("Accept-Encoding", "gzip")]) {
            request = request.header(name, value);
        }
        let secret = self.secret()?;
        let user = self.user.as_deref().or(self.kind.default_user.filter(|_| secret.is_some()));
        let credentials = match (user, &secret) {
            (Some(user), secret) => {
                Some(("Basic", STANDARD.encode(format!("{user}:{}", secret.as_deref().unwrap_or("")))))
            }
            (None, secret) => secret.clone().map(|token| ("Bearer", token)),
        };
        if let Some((scheme, credentials)) = &credentials {
            request = request.header("Authorization", format!("{scheme} {credentials}"));
        }

        let response = request.send(body).map_err(explain)?;
        let (status, is_packed) = (
            response.status(),
            response.headers().get("Content-Encoding").is_some_and(|coding| coding == "gzip"),
        );
        let reader = response.into_body().into_reader();
        let reader: Box<dyn Read> =
            if is_packed { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) };
        let mut answer = Vec::new();
        if status.is_success() {
            reader.take(max_answer_bytes + 1).read_to_end(&mut answer).context("its answer broke off")?;
            ensure!(
                answer.len() as u64 <= max_answer_bytes,
                "its answer is larger than {} MB",
                max_answer_bytes >> 20
            );
            return Ok(answer);
        }
        // The status is the answer, even if no text follows. A proxy's page may quote the request.
        let _ = reader.take(MAX_COMPLAINT_BYTES + 2 * MAX_SECRET_BYTES).read_to_end(&mut answer);
        let secrets = credentials.iter().map(|(_, credentials)| credentials).chain(&secret);
        let text = secrets
            .fold(String::from_utf8_lossy(&answer).into_owned(), |text, secret| text.replace(secret, "***"));
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let text = printable(&text.as_bytes()[..text.floor_char_boundary(MAX_COMPLAINT_BYTES as usize)])
            .into_owned();
        let refusal = anyhow!(Refusal { status: status.as_u16(), text });
        Err(match status.as_u16() {
            401 | 403 if secret.is_none() => {
                refusal.context(format!("it may want a password ({})", self.kind.secret_advice()))
            }
            300..=399 => refusal.context("prof follows no redirect, so give the address that it leads to"),
            _ => refusal,
        })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {}", self.kind.name, printable(self.base.as_bytes()))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "it answered {}{}{}", self.status, if self.text.is_empty() { "" } else { ": " }, self.text)
    }
}

impl std::error::Error for Refusal {}

fn explain(error: ureq::Error) -> anyhow::Error {
    let text = match error {
        ureq::Error::Io(error) => error.to_string(),
        ureq::Error::Timeout(_) => "it did not answer in time".to_owned(),
        other => other.to_string(),
    };
    let advice = if text.contains("UnknownIssuer") {
        ": if a private authority signed it, name that with --ca-file"
    } else {
        ""
    };
    anyhow!("{}{advice}", printable(text.as_bytes()))
}

fn from_environment(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|value| !value.is_empty())
}

fn read_small(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Ok(crate::files::read_at_most(path, max_bytes)?)
}

fn read_certificates(path: &Path) -> Result<RootCerts> {
    let read = || {
        let pem = read_small(path, MAX_CERTIFICATES_BYTES)?;
        let certificate =
            |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
        let certificates: Vec<_> =
            ureq::tls::parse_pem(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem))
                .take_while(Result::is_ok)
                .filter_map(certificate)
                .collect();
        ensure!(
            !certificates.is_empty(),
            "it has none in PEM, which starts with -----BEGIN CERTIFICATE-----"
        );
        Ok(RootCerts::new_with_certs(&certificates))
    };
    read().with_context(|| format!("cannot read certificates from {}", printable_path(path)))
}

/// At a level that is nearly as small as the default, in a third of the time.
pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("memory takes any bytes")
}

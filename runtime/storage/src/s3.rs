//! The S3 client's settings, and what its errors may say.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{ClientConfigKey, RetryConfig, RetryError};
use shoal_core::env::S3Settings;

/// For one request, which moves up to a part.
const TIMEOUT_SECONDS: u64 = 120;

/// `given` has what the `AWS_*` variables say. The `settings` come before those.
pub fn open(
    given: AmazonS3Builder,
    bucket: &str,
    settings: &S3Settings,
) -> object_store::Result<AmazonS3> {
    #[allow(deprecated)] // As in the rest of Shoal: ring starts faster.
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Callers start again by themselves, once they have said what is wrong. But that sends every part
    // again, so there is time here to repeat a request that has stalled.
    let retry_timeout = Duration::from_secs(TIMEOUT_SECONDS * 3 / 2);
    let mut builder = given
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { max_retries: 3, retry_timeout, ..RetryConfig::default() })
        .with_config(Key::Client(ClientConfigKey::Timeout), format!("{TIMEOUT_SECONDS}s"));
    let inherited =
        [Key::S3Endpoint, Key::Endpoint].iter().find_map(|key| builder.get_config_value(key));
    let endpoint = settings.endpoint.clone().or(inherited);
    builder =
        builder.with_allow_http(endpoint.as_ref().is_some_and(|it| it.starts_with("http://")));
    if let Some(endpoint) = endpoint {
        builder = builder.with_config(Key::S3Endpoint, endpoint);
    }
    if let Some(region) = &settings.region {
        builder = builder.with_region(region);
    }
    // A Secret that was made with `echo` or from a file ends in a line break.
    for key in [Key::AccessKeyId, Key::SecretAccessKey, Key::Token] {
        if let Some(value) = builder.get_config_value(&key) {
            builder = builder.with_config(key, value.trim());
        }
    }
    builder.build()
}

/// The code and the message of S3's answer. The rest of it may repeat the session's token, and has
/// an id that differs each time.
pub fn refusal(error: &RetryError) -> Option<String> {
    let (status, body) = (error.status()?, error.body()?);
    let field = |name| body.split_once(&format!("<{name}>"))?.1.split('<').next();
    let code = field("Code")?;
    Some(format!("{code} ({status}): {}", field("Message").unwrap_or("there is no message")))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use object_store::ObjectStoreExt;

    use super::*;

    /// As Amazon words it.
    const EXPIRED: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Error><Code>ExpiredToken</Code>\
        <Message>The provided token has expired.</Message><Token-0>session</Token-0>\
        <RequestId>4442587FB7D0A2F9</RequestId></Error>";

    /// Asks a server that refuses. `configure` is given its URL. Returns the error and the request.
    fn refused(
        configure: impl FnOnce(AmazonS3Builder, String) -> (AmazonS3Builder, Option<String>),
    ) -> (String, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (heard, requests) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            heard.send(lines.take_while(|line| !line.is_empty()).collect::<String>()).unwrap();
            let len = EXPIRED.len();
            write!(stream, "HTTP/1.1 400 Bad Request\r\ncontent-length: {len}\r\n\r\n{EXPIRED}")
        });
        let keys = AmazonS3Builder::new().with_access_key_id("id").with_secret_access_key("dummy");
        let (given, endpoint) = configure(keys.with_token("session"), url);
        let store = open(given, "jobs", &S3Settings { endpoint, region: None }).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let error = crate::Error::from(runtime.block_on(store.get(&"file".into())).unwrap_err());
        (error.to_string(), requests.try_recv().unwrap_or_default())
    }

    #[test]
    fn a_refusal_is_told_without_the_token() {
        let (error, _) = refused(|given, url| (given, Some(url)));
        assert_eq!(error, "ExpiredToken (400 Bad Request): The provided token has expired.");
    }

    #[test]
    fn the_jobs_endpoint_comes_before_the_variables() {
        for key in [Key::S3Endpoint, Key::Endpoint] {
            let (error, request) = refused(|given, url| (given.with_config(key, url), None));
            assert!(request.starts_with("GET /jobs/file "), "{error}");
            let (_, request) = refused(|given, url| {
                (given.with_config(key, format!("{url}/elsewhere")), Some(url))
            });
            assert!(request.starts_with("GET /jobs/file "), "{request}");
        }
    }

    #[test]
    fn a_key_may_end_in_a_line_break() {
        let (error, request) = refused(|given, url| (given.with_access_key_id("id\n"), Some(url)));
        assert!(request.contains("Credential=id/"), "{error}");
    }
}

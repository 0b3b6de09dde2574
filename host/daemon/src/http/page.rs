//! The web page's files, which are embedded as they stand in `web/`.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// Forbids other origins, inline code, and scripts that turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Each file's route, media type and text.
macro_rules! files {
    ($($kind:literal: $($name:literal)+,)*) => {
        &[
            ("/", "text/html; charset=utf-8", include_str!("../../web/index.html")),
            $($((concat!("/web/", $name), $kind, include_str!(concat!("../../web/", $name))),)+)*
        ]
    };
}

static FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml": "icon.svg",
    "text/css; charset=utf-8": "page.css" "devices.css" "timeline.css",
    "text/javascript; charset=utf-8": "attention.js" "bookings.js" "chart.js" "details.js"
        "devices.js" "dom.js" "events.js" "fabric.js" "feed.js" "layout.js" "main.js" "periods.js"
        "place.js" "request.js" "scene.js" "summary.js" "table.js" "tables.js" "timeline.js"
        "topology.js" "usage.js" "waiters.js" "words.js",
};

pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(route, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, a browser must not use the previous version's scripts.
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get(async move || (headers, text)))
    })
}

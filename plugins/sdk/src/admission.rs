//! Accepts, refuses or narrows a request, by a site's own rules.

use crate::Result;
use crate::bindings::Export;
use crate::bindings::admission::exports::hostler::plugin::admission as wit;

pub use wit::{Decision, Narrowing, Request, Want};

/// The rest of what the host knows is in [`context`](crate::context).
pub trait Admission {
    /// After an error the request is refused, unless an admin made it.
    fn admit(request: &Request) -> Result<Decision>;
}

/// Exports a type that implements [`Admission`].
#[macro_export]
macro_rules! export_admission {
    ($plugin:ty) => {
        $crate::__export!(admission, $plugin);
    };
}

impl Narrowing {
    /// One that changes nothing yet. The user is shown the reason if it does.
    pub fn because(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            queue: None,
            time_limit_ms: None,
            only: None,
            except: Vec::new(),
        }
    }
}

impl<T: Admission> wit::Guest for Export<T> {
    fn admit(request: Request) -> Result<Decision> {
        T::admit(&request)
    }
}

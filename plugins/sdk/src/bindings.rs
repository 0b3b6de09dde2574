//! Code generated from `wit/`. Each world has its own module, so that a plugin exports only the
//! interfaces that it names, and all of them share one set of types.
//!
//! It is public only for the macros, and may change in any release.

use std::marker::PhantomData;

/// Joins an author's trait to the generated one.
pub struct Export<T>(PhantomData<T>);

pub mod imports {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "hardware-imports",
        generate_unused_types: true,
        additional_derives: [PartialEq],
    });
}

pub mod control {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "control-imports",
        additional_derives: [PartialEq],
    });
}

pub mod mig {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "mig-imports",
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
        },
    });
}

pub mod discovery {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "discovery-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/files@1.1.0": crate::bindings::imports::hostler::plugin::files,
            "hostler:plugin/nvml@1.1.0": crate::bindings::imports::hostler::plugin::nvml,
            "hostler:plugin/programs@1.1.0": crate::bindings::imports::hostler::plugin::programs,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod health {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "health-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/files@1.1.0": crate::bindings::imports::hostler::plugin::files,
            "hostler:plugin/nvml@1.1.0": crate::bindings::imports::hostler::plugin::nvml,
            "hostler:plugin/programs@1.1.0": crate::bindings::imports::hostler::plugin::programs,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod recovery {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "recovery-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/control@1.1.0": crate::bindings::control::hostler::plugin::control,
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/files@1.1.0": crate::bindings::imports::hostler::plugin::files,
            "hostler:plugin/nvml@1.1.0": crate::bindings::imports::hostler::plugin::nvml,
            "hostler:plugin/programs@1.1.0": crate::bindings::imports::hostler::plugin::programs,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod lease_clean_up {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "lease-clean-up-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/control@1.1.0": crate::bindings::control::hostler::plugin::control,
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/files@1.1.0": crate::bindings::imports::hostler::plugin::files,
            "hostler:plugin/nvml@1.1.0": crate::bindings::imports::hostler::plugin::nvml,
            "hostler:plugin/programs@1.1.0": crate::bindings::imports::hostler::plugin::programs,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod partitioning {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "partitioning-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/control@1.1.0": crate::bindings::control::hostler::plugin::control,
            "hostler:plugin/mig@1.1.0": crate::bindings::mig::hostler::plugin::mig,
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/files@1.1.0": crate::bindings::imports::hostler::plugin::files,
            "hostler:plugin/nvml@1.1.0": crate::bindings::imports::hostler::plugin::nvml,
            "hostler:plugin/programs@1.1.0": crate::bindings::imports::hostler::plugin::programs,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod placement {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "placement-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod ordering {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "ordering-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod policy {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "policy-imports",
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
        },
    });
}

pub mod admission {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "admission-plugin",
        pub_export_macro: true,
        additional_derives: [PartialEq],
        with: {
            "hostler:plugin/types@1.1.0": crate::bindings::imports::hostler::plugin::types,
            "hostler:plugin/log@1.1.0": crate::bindings::imports::hostler::plugin::log,
            "hostler:plugin/settings@1.1.0": crate::bindings::imports::hostler::plugin::settings,
            "hostler:plugin/context@1.1.0": crate::bindings::policy::hostler::plugin::context,
        },
    });
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($world:ident, $plugin:ty) => {
        #[allow(unsafe_code)]
        const _: () = {
            type Exported = $crate::bindings::Export<$plugin>;
            #[cfg(target_arch = "wasm32")]
    $crate::bindings::$world::export!(Exported with_types_in $crate::bindings::$world);
            // Natively nothing is exported, and the plugin must not look unused.
            let _: Option<Exported> = None;
        };
    };
}

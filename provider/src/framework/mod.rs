//! What all resources share: the `Resource` trait, the driver that serves it to Pulumi, and the update executor.

pub mod driver;
pub mod executor;
pub mod extra_xml;
#[cfg(test)]
pub mod golden;
pub mod lifecycle;
pub mod resource;
pub mod restart;
pub mod transition;

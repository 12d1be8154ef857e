//! The package's publication URLs, all derived from `repository` in the workspace's `Cargo.toml`.

/// The SDKs' name. `libvirt` alone would claim the names of Pulumi's own deprecated packages.
pub const SDK_NAME: &str = "pulumi-libvirt-native";

/// Without a download URL, Pulumi would search the releases of its deprecated provider. It rejects this one without a
/// network request, and shows it to the user.
const UNPUBLISHED_URL: &str = "unpublished:install-the-plugin-by-hand";

pub struct Publication {
    pub repository: &'static str,
    /// The URL from which Pulumi downloads the plugin if it is not installed.
    pub download_url: String,
    pub go_module: String,
}

impl Publication {
    pub fn from_manifest() -> Self {
        Self::from_repository(env!("CARGO_PKG_REPOSITORY"))
    }

    fn from_repository(repository: &'static str) -> Self {
        let repository = repository.trim_end_matches('/').trim_end_matches(".git");
        let Some((_, host_and_path)) = repository.split_once("://") else {
            assert!(repository.is_empty(), "`repository` in Cargo.toml must be empty or start with https://");
            return Self { repository, download_url: UNPUBLISHED_URL.into(), go_module: format!("{SDK_NAME}/sdk/go") };
        };
        let download_url = match host_and_path.strip_prefix("github.com/") {
            // Through GitHub's API, private releases work too.
            Some(project) => format!("github://api.github.com/{project}"),
            None => format!("{repository}/releases/download/v${{VERSION}}"),
        };
        Self { repository, download_url, go_module: format!("{host_and_path}/sdk/go") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_url_is_derived_from_the_repository() {
        for (repository, download_url, go_module) in [
            ("", UNPUBLISHED_URL, "pulumi-libvirt-native/sdk/go"),
            ("https://github.com/o/r", "github://api.github.com/o/r", "github.com/o/r/sdk/go"),
            ("https://github.com/o/r.git/", "github://api.github.com/o/r", "github.com/o/r/sdk/go"),
            ("https://forge.test/o/r", "https://forge.test/o/r/releases/download/v${VERSION}", "forge.test/o/r/sdk/go"),
        ] {
            let publication = Publication::from_repository(repository);
            assert_eq!((&*publication.download_url, &*publication.go_module), (download_url, go_module));
        }
    }
}

//! Addresses and clients for scraping inside the cluster.

/// Starts a client for addresses inside the cluster, whose requests no proxy should see.
pub(crate) fn in_cluster_client() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .user_agent(joiner_agent_base::aws::USER_AGENT)
        .no_proxy();
    builder
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
}

/// Joins an address and a port. An IPv6 address is put in brackets.
pub(crate) fn socket_address(ip: &str, port: impl std::fmt::Display) -> String {
    if ip.contains(':') {
        format!("[{ip}]:{port}")
    } else {
        format!("{ip}:{port}")
    }
}

pub(crate) fn is_scheme(text: &str) -> bool {
    matches!(text, "http" | "https")
}

/// Returns the URL of an address that is only a host and a port.
pub(crate) fn base_url(scheme: &str, address: &str) -> Option<reqwest::Url> {
    let is_bare = is_scheme(scheme) && !address.contains(['/', '@', '?', '#', '\\']);
    if !is_bare {
        return None;
    }
    reqwest::Url::parse(&format!("{scheme}://{address}")).ok()
}

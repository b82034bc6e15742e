//! User data for Windows: one PowerShell block, with the user's script and then the AMI's bootstrap
//! script.

use crate::{BootLogs, Error, UserDataInputs};

const OPEN: &str = "<powershell>";
const CLOSE: &str = "</powershell>";

pub fn write(inputs: &UserDataInputs) -> Result<String, Error> {
    let (custom, trailer) = custom_script(&inputs.custom)?;
    let cluster = inputs.cluster;
    let flags = inputs.kubelet.flags();
    let parameters = [
        ("EKSClusterName", Some(&cluster.name)),
        ("APIServerEndpoint", Some(&cluster.endpoint)),
        ("Base64ClusterCA", cluster.ca_bundle.as_ref()),
        ("ServiceCIDR", cluster.service_cidr.as_ref()),
        ("DNSClusterIP", inputs.kubelet.config.cluster_dns.first()),
        ("KubeletExtraArgs", Some(&flags)),
    ];
    let mut script = String::from(r#"& "$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1""#);
    for (name, value) in parameters {
        if let Some(value) = value {
            script += &format!(" `\n  -{name} {}", quote(value));
        }
    }
    let shipper = inputs
        .boot_logs
        .as_ref()
        .map(BootLogs::for_windows)
        .unwrap_or_default();
    let (before, after) = if must_come_first(custom) {
        ("", &*shipper)
    } else {
        (&*shipper, "")
    };
    Ok(format!(
        "{OPEN}\n{before}{custom}\n\n{after}{script}\n{CLOSE}{trailer}\n"
    ))
}

/// Returns whether the script may have a `using` or `param` statement, which nothing can precede.
fn must_come_first(script: &str) -> bool {
    let script = script.to_ascii_lowercase();
    // A `param` after the start of a function belongs to that function.
    let mut head = script
        .lines()
        .map(str::trim_start)
        .take_while(|line| !line.starts_with("function "));
    head.any(|line| {
        ["using ", "param", "[cmdletbinding"]
            .iter()
            .any(|word| line.starts_with(word))
    })
}

/// Returns the user's script without its `<powershell>` tags, and whatever follows them, such as
/// `<persist>`.
fn custom_script(text: &str) -> Result<(&str, &str), Error> {
    let text = text.trim();
    let (script, trailer) = text
        .strip_prefix(OPEN)
        .and_then(|rest| rest.split_once(CLOSE))
        .unwrap_or((text, ""));
    let has_tag = |text: &str| {
        [OPEN, CLOSE]
            .iter()
            .any(|tag| text.to_ascii_lowercase().contains(tag))
    };
    if has_tag(script) || has_tag(trailer) {
        return Err(Error::Unreadable(format!(
            "must be plain PowerShell, or start with one {OPEN} block"
        )));
    }
    Ok((script.trim(), trailer))
}

/// Returns a PowerShell expression that evaluates to `text`.
///
/// It is plain ASCII, because PowerShell treats typographic quotes as quotes and reads a script in
/// the local code page. It also holds no closing tag, which would end the block.
fn quote(text: &str) -> String {
    let mut quoted = String::from("'");
    let mut is_sum = false;
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok('\'') => quoted += "''",
            Ok(plain @ ' '..='~') if !(plain == '/' && quoted.ends_with('<')) => quoted.push(plain),
            _ => {
                quoted += &format!("' + [char]{unit} + '");
                is_sum = true;
            }
        }
    }
    if is_sum {
        format!("({quoted}')")
    } else {
        quoted + "'"
    }
}

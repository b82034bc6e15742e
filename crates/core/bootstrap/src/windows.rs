//! Windows: one PowerShell block, with the user's script and then the image's bootstrap script.

use crate::{BootLogs, Error, Job};

const OPEN: &str = "<powershell>";
const CLOSE: &str = "</powershell>";

pub fn write(job: &Job) -> Result<String, Error> {
    let (own, trailer) = own_script(&job.own)?;
    let cluster = job.cluster;
    let flags = job.registration.flags();
    let parameters = [
        ("EKSClusterName", Some(&cluster.name)),
        ("APIServerEndpoint", Some(&cluster.endpoint)),
        ("Base64ClusterCA", cluster.ca_bundle.as_ref()),
        ("ServiceCIDR", cluster.service_cidr.as_ref()),
        ("DNSClusterIP", job.registration.config.cluster_dns.first()),
        ("KubeletExtraArgs", Some(&flags)),
    ];
    let mut script = String::from(r#"& "$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1""#);
    for (name, value) in parameters {
        if let Some(value) = value {
            script += &format!(" `\n  -{name} {}", quote(value));
        }
    }
    let shipper = job.boot_logs.as_ref().map(BootLogs::for_windows).unwrap_or_default();
    let (before, after) = if must_come_first(own) { ("", &*shipper) } else { (&*shipper, "") };
    Ok(format!("{OPEN}\n{before}{own}\n\n{after}{script}\n{CLOSE}{trailer}\n"))
}

/// Whether the script may have a `using` or `param` statement, which nothing can precede.
fn must_come_first(script: &str) -> bool {
    let script = script.to_ascii_lowercase();
    // What follows a function's opening belongs to that function.
    let mut head = script.lines().map(str::trim_start).take_while(|line| !line.starts_with("function "));
    head.any(|line| ["using ", "param", "[cmdletbinding"].iter().any(|word| line.starts_with(word)))
}

/// The user's script without its own tags, if it has them, and what follows them, such as `<persist>`.
fn own_script(text: &str) -> Result<(&str, &str), Error> {
    let text = text.trim();
    let (script, trailer) = text.strip_prefix(OPEN).and_then(|rest| rest.split_once(CLOSE)).unwrap_or((text, ""));
    let has_tag = |text: &str| [OPEN, CLOSE].iter().any(|tag| text.to_ascii_lowercase().contains(tag));
    if has_tag(script) || has_tag(trailer) {
        return Err(Error::Unreadable(format!("must be plain PowerShell, or start with one {OPEN} block")));
    }
    Ok((script.trim(), trailer))
}

/// An expression that gives `text`. It is plain ASCII, because PowerShell takes typographic quotes for quotes and
/// reads a script in the local code page; and it holds no closing tag, which would end the block.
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
    if is_sum { format!("({quoted}')") } else { quoted + "'" }
}

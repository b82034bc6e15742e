//! Says what is wrong with the input, and where.

use std::fmt::{self, Display};

/// A warning or an error about the input, with its file, line, object and field.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct InputProblem {
    /// The file's name, which is empty for an object that came from no file.
    pub file: String,
    pub line: Option<usize>,
    /// The object, such as `Deployment shop/web`.
    pub object: String,
    /// The field, such as `spec.template.spec.containers[0].resources`.
    pub field: String,
    pub message: String,
}

impl InputProblem {
    pub(crate) fn new(message: impl Display) -> Self {
        Self::at("", message)
    }

    pub(crate) fn at(field: impl Display, message: impl Display) -> Self {
        Self {
            field: field.to_string(),
            message: message.to_string(),
            ..Self::default()
        }
    }

    /// Puts `parent` before the path of the field.
    pub(crate) fn under(mut self, parent: impl Display) -> Self {
        let dot = if self.field.is_empty() || self.field.starts_with('[') {
            ""
        } else {
            "."
        };
        self.field = format!("{parent}{dot}{}", self.field);
        self
    }

    pub(crate) fn of(mut self, kind: &str, namespace: &str, name: &str) -> Self {
        let slash = if namespace.is_empty() || name.is_empty() {
            ""
        } else {
            "/"
        };
        self.object = format!("{kind} {namespace}{slash}{name}")
            .trim_end()
            .to_owned();
        self
    }
}

impl Display for InputProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self
            .line
            .map_or_else(|| self.file.clone(), |line| format!("{}:{line}", self.file));
        for part in [&place, &self.object, &self.field]
            .into_iter()
            .filter(|part| !part.is_empty())
        {
            write!(f, "{part}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for InputProblem {}

/// The result of a conversion. The error is boxed, because nearly no conversion fails.
pub(crate) type Result<T> = std::result::Result<T, Box<InputProblem>>;

pub(crate) fn fail<T>(field: impl Display, message: impl Display) -> Result<T> {
    Err(Box::new(InputProblem::at(field, message)))
}

/// Puts a parent's path before the field of an error.
pub(crate) trait Under<T> {
    fn under(self, parent: impl Display) -> Result<T>;
}

impl<T> Under<T> for Result<T> {
    fn under(self, parent: impl Display) -> Result<T> {
        self.map_err(|problem| Box::new(problem.under(parent)))
    }
}

/// Converts each item of the list `field`, which may be absent.
pub(crate) fn each<T, U>(
    field: &str,
    items: Option<Vec<T>>,
    mut convert: impl FnMut(T) -> Result<U>,
) -> Result<Vec<U>> {
    let items = items.unwrap_or_default();
    // Collecting in place would keep the far larger allocation of the Kubernetes types.
    let mut converted = Vec::with_capacity(items.len());
    for (index, item) in items.into_iter().enumerate() {
        converted.push(convert(item).under(format_args!("{field}[{index}]"))?);
    }
    Ok(converted)
}

/// Says whether the text holds something that a template engine or a person was meant to fill in.
pub(crate) fn has_placeholder(text: &str) -> bool {
    let encloses = |open, close| {
        text.split_once(open)
            .is_some_and(|(_, rest)| rest.contains(close))
    };
    let names_variable = text
        .split('$')
        .skip(1)
        .any(|rest| rest.starts_with(|c: char| c.is_ascii_alphabetic()));
    names_variable
        || encloses("${", "}")
        || encloses("$(", ")")
        || encloses("{{", "}}")
        || encloses("<", ">")
}

/// Returns "; did you mean NAME?" if `written` is probably a misspelling of a name in `known`, and
/// else an empty string.
pub(crate) fn suggestion<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let written = written.to_lowercase();
    let plausible = known
        .into_iter()
        .filter(|name| name.len().abs_diff(written.len()) <= 2);
    let nearest = plausible
        .map(|name| (strsim::osa_distance(&written, &name.to_lowercase()), name))
        .min();
    nearest
        .filter(|(edits, _)| *edits <= 2)
        .map(|(_, name)| format!("; did you mean {name}?"))
        .unwrap_or_default()
}

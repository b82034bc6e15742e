//! Edits a container's environment variables. A value that the container has, itself or from a
//! ConfigMap, wins over one that is added.

use k8s_openapi::api::core::v1::EnvVar;
use serde_json::json;

use super::pod::Variable;
use crate::fields::TextMap;

/// The variables of one container.
#[derive(Clone)]
pub struct Env<'a> {
    pub own: Vec<Variable>,
    /// The variables that come from `envFrom`.
    pub inherited: &'a TextMap,
}

impl Env<'_> {
    /// Finds a variable. Of two with the same name, the last one counts.
    fn position(&self, name: &str) -> Option<usize> {
        self.own.iter().rposition(|variable| variable.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.position(name).is_some() || self.inherited.contains_key(name)
    }

    /// Says whether the variable has `valueFrom`, so that its value is known only when the
    /// container starts.
    pub fn is_indirect(&self, name: &str) -> bool {
        self.position(name)
            .is_some_and(|at| self.own[at].source.contains_key("valueFrom"))
    }

    pub fn get(&self, name: &str) -> &str {
        let value = self
            .position(name)
            .map_or(self.inherited.get(name), |at| self.own[at].value.as_ref());
        value.map_or("", String::as_str)
    }

    /// Returns the variable's value, preceded by a ConfigMap's value if it refers to that.
    pub fn parts(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        let value = self.get(name);
        let referred = if value.contains(&format!("$({name})")) {
            self.inherited.get(name)
        } else {
            None
        };
        referred.map(String::as_str).into_iter().chain([value])
    }

    pub fn set_default(&mut self, name: &str, value: &str) {
        if !self.has(name) && !value.is_empty() {
            self.own.push(Variable {
                name: name.into(),
                value: Some(value.into()),
                ..Variable::default()
            });
        }
    }

    pub fn set_defaults(&mut self, variables: &[EnvVar]) {
        for EnvVar {
            name,
            value,
            value_from,
        } in variables
        {
            if !self.has(name) {
                let source = value_from
                    .iter()
                    .map(|from| ("valueFrom".into(), json!(from)))
                    .collect();
                self.own.push(Variable {
                    name: name.clone(),
                    value: value.clone(),
                    source,
                });
            }
        }
    }

    /// Adds a variable that the downward API fills with a field of the pod, and returns a reference
    /// to it.
    pub fn refer_to_field(&mut self, name: &str, path: &str) -> String {
        if !self.has(name) {
            let source = [("valueFrom".into(), json!({"fieldRef": {"fieldPath": path}}))]
                .into_iter()
                .collect();
            self.own.push(Variable {
                name: name.into(),
                value: None,
                source,
            });
        }
        format!("$({name})")
    }

    /// Puts text before and after a variable's value. A ConfigMap's value is referred to and not
    /// copied, so that a later edit of it still counts.
    pub fn extend(&mut self, name: &str, before: &str, separator: &str, after: &str) {
        let position = self.position(name);
        let known = self.get(name);
        let old = if position.is_some() || known.is_empty() {
            known.to_owned()
        } else {
            format!("$({name})")
        };
        let parts = [before, old.strip_suffix(separator).unwrap_or(&old), after];
        let value = Some(
            parts
                .into_iter()
                .filter(|part| !part.is_empty())
                .collect::<Vec<_>>()
                .join(separator),
        );
        match position {
            Some(at) => self.own[at].value = value,
            None => self.own.push(Variable {
                name: name.into(),
                value,
                ..Variable::default()
            }),
        }
    }

    /// Makes a variable the last, since it can refer only to those before it.
    pub fn move_to_the_end(&mut self, name: &str) {
        if let Some(at) = self.position(name) {
            self.own[at..].rotate_left(1);
        }
    }
}

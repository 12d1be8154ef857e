//! Property paths, formatted in Pulumi's syntax: `disks[0].bus`, `headers["X.Y"]`.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathSegment {
    Field(String),
    Index(usize),
}

/// The default, empty path is the whole resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path(Vec<PathSegment>);

impl Path {
    pub fn with_field(&self, name: &str) -> Self {
        self.with_segment(PathSegment::Field(name.to_owned()))
    }

    pub fn with_index(&self, index: usize) -> Self {
        self.with_segment(PathSegment::Index(index))
    }

    fn with_segment(&self, segment: PathSegment) -> Self {
        Self(self.0.iter().cloned().chain([segment]).collect())
    }

    pub fn as_segments(&self) -> &[PathSegment] {
        &self.0
    }

    /// The name of the top-level property.
    pub fn get_root_key(&self) -> &str {
        match self.0.first() {
            Some(PathSegment::Field(name)) => name,
            _ => "",
        }
    }

    pub fn is_within(&self, prefix: &Path) -> bool {
        self.0.starts_with(&prefix.0)
    }

    pub fn has_overlap_with(&self, other: &Path) -> bool {
        self.is_within(other) || other.is_within(self)
    }
}

/// Parses dot-separated field names.
impl From<&str> for Path {
    fn from(fields: &str) -> Self {
        Self(fields.split('.').map(|name| PathSegment::Field(name.into())).collect())
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                PathSegment::Index(index) => write!(f, "[{index}]")?,
                PathSegment::Field(name) if !is_identifier(name) => {
                    // A trailing backslash would escape the closing quote, and cannot itself be escaped.
                    let padding = if name.ends_with('\\') { " " } else { "" };
                    write!(f, "[\"{}{padding}\"]", name.replace('"', "\\\""))?;
                }
                PathSegment::Field(name) if position == 0 => f.write_str(name)?,
                PathSegment::Field(name) => write!(f, ".{name}")?,
            }
        }
        Ok(())
    }
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_formatted_in_pulumi_syntax() {
        let disk = Path::from("disks").with_index(0);
        assert_eq!(disk.with_field("bus").to_string(), "disks[0].bus");
        assert_eq!(disk.with_field("a.\"b").to_string(), r#"disks[0]["a.\"b"]"#);
        assert_eq!(Path::default().with_field("x[").to_string(), r#"["x["]"#);
    }
}

//! The output of `doctor`. Each finding is printed immediately, since a host may respond slowly.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;

use crate::types::HostUri;

pub struct Report<'a> {
    output: &'a mut dyn Write,
    /// The name of the current check.
    subject: &'static str,
    uri: String,
    pub warning_count: usize,
    pub error_count: usize,
}

impl<'a> Report<'a> {
    pub fn new(output: &'a mut dyn Write, uri: &HostUri) -> Self {
        Self { output, subject: "", uri: uri.to_string(), warning_count: 0, error_count: 0 }
    }

    /// Runs one check. An error is reported as a problem, and the other checks still run.
    pub fn run_check(&mut self, subject: &'static str, check: impl FnOnce(&mut Self) -> Result<()>) {
        self.subject = subject;
        if let Err(error) = check(self) {
            self.error_count += 1;
            self.print_finding("PROBLEM", format_args!("{error:#}"));
        }
    }

    /// A shell-quoted virsh command for this hypervisor.
    pub fn format_virsh_command(&self, command: &str, name: &str) -> String {
        format!("`{}`", shell_words::join(["virsh", "-c", &self.uri, command, name]))
    }

    pub fn add_success(&mut self, finding: impl Display) {
        self.print_finding("ok", finding);
    }

    /// Reports a condition that makes some programs fail or run slowly.
    pub fn add_warning(&mut self, finding: impl Display, fix: impl Display) {
        self.warning_count += 1;
        self.print_finding("warning", format_args!("{finding}\n{fix}"));
    }

    /// Reports a fault, which makes `doctor` fail.
    pub fn add_problem(&mut self, finding: impl Display, fix: impl Display) {
        self.error_count += 1;
        self.print_finding("PROBLEM", format_args!("{finding}\n{fix}"));
    }

    pub fn count_findings(&self) -> usize {
        self.warning_count + self.error_count
    }

    fn print_finding(&mut self, level: &str, text: impl Display) {
        let heading = format!("{level:<8} {:<11} ", self.subject);
        let text = text.to_string().replace('\n', &format!("\n{:1$}", "", heading.len()));
        // Ignores a closed pipe, as after `head`, so that the exit status still reflects the findings.
        let _ = writeln!(self.output, "{heading}{text}");
    }
}

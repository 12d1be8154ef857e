// Package zxcvbn replaces the password estimator in the Pulumi CLI that the tests run. The original
// decodes its dictionaries at each start of the CLI.
package zxcvbn

// Result has the fields that the CLI reads.
type Result struct{ Entropy float64 }

// PasswordStrength panics, so that no test can depend on this replacement.
func PasswordStrength(string, []string) Result {
	panic("pulumi-tuned has no password estimator: pass --plaintext or --secret to `config set`")
}

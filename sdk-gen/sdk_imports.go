//go:build sdk_imports

package main

// Never built. The generated Go SDK copies this module's go.mod and go.sum, and these imports
// make `go mod tidy` keep what that SDK needs.
import (
	_ "github.com/pulumi/pulumi/sdk/v3/go/pulumi"
	_ "github.com/pulumi/pulumi/sdk/v3/go/pulumi/config"
)

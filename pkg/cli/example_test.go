package cli_test

import (
	"github.com/inline-csi/inline-csi/pkg/cli"
	"github.com/inline-csi/inline-csi/pkg/source/scratch"
	"github.com/inline-csi/inline-csi/pkg/source/share"
)

// All of a main function: a driver with two of the sources, under its own name.
func ExampleMain() {
	cli.Main("small.csi.example.com", scratch.Kind(), share.Kind())
}

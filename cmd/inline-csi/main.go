// Command inline-csi is a CSI driver for pod-inline ephemeral volumes.
package main

import (
	"github.com/inline-csi/inline-csi/pkg/cli"
	"github.com/inline-csi/inline-csi/pkg/source/git"
	"github.com/inline-csi/inline-csi/pkg/source/image"
	"github.com/inline-csi/inline-csi/pkg/source/scratch"
	"github.com/inline-csi/inline-csi/pkg/source/secrets"
	"github.com/inline-csi/inline-csi/pkg/source/share"
)

func main() {
	cli.Main("inline.csi.internal",
		scratch.Kind(),
		share.Kind(),
		image.Kind(),
		git.Kind(),
		secrets.Kind(),
	)
}

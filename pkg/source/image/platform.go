package image

import (
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

// platform is a Linux architecture, and the variants that it runs, best first.
type platform struct {
	architecture string
	variants     []string
}

func nodePlatform() platform {
	p := platform{architecture: runtime.GOARCH, variants: []string{""}}
	switch p.architecture {
	case "amd64":
		p.variants = []string{"", "v1"}
	case "arm64":
		p.variants = []string{"", "v8", "v8.0"}
	case "arm":
		p.variants = []string{"v7", "", "v6", "v5"}
		if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "GOARM", Value: "6"}) {
			p.variants = []string{"v6", "v5"}
		}
	}
	return p
}

// choose picks an index's best entry for the node. One that names no platform
// is for all of them.
func choose(entries []ocispec.Descriptor, node platform) (ocispec.Descriptor, error) {
	for _, variant := range node.variants {
		for _, entry := range entries {
			if p := entry.Platform; p != nil && p.OS == "linux" && p.Architecture == node.architecture && p.Variant == variant {
				return entry, nil
			}
		}
	}
	var offered []string
	for _, entry := range entries {
		p := entry.Platform
		if p == nil {
			return entry, nil
		}
		if p.OS != "unknown" { // an attestation
			offered = append(offered, strings.TrimSuffix(p.OS+"/"+p.Architecture+"/"+p.Variant, "/"))
		}
	}
	return ocispec.Descriptor{}, volume.Errorf(volume.ErrNotFound, "the index has nothing for linux/%s; it offers %.300q",
		node.architecture, strings.Join(offered, ", "))
}

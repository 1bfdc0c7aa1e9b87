package git

import (
	"time"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

// spec is a volume's attributes, parsed.
type spec struct {
	address address
	ref     ref
	path    string
	refresh time.Duration
	layer   *volume.Space
}

func parseSpec(r volume.Request) (s spec, err error) {
	if s.address, err = parseAddress(r.Attributes["git"]); err != nil {
		return s, err
	}
	if s.ref, err = parseRef(r.Attributes["ref"]); err != nil {
		return s, err
	}
	if s.path, err = r.Attributes.Path("path"); err != nil {
		return s, err
	}
	if s.refresh, err = r.Refresh(); err != nil {
		return s, err
	}
	s.layer, err = r.Layer()
	return s, err
}

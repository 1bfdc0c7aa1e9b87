// Package secrets fills volumes from the providers of the Secrets Store CSI
// Driver, such as Vault's, over their own gRPC protocol.
//
// A pod only names a profile. The provider, its parameters and the token that
// it receives come from the policy, because a pod author who could set them
// could send a token to any server, or borrow the provider's own identity.
package secrets

import (
	"context"
	"io/fs"
	"time"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

const (
	// everyRepublish is a refresh interval that has always passed.
	everyRepublish = time.Nanosecond
	// optionalWait is how long a silent provider delays a pod that can do without it.
	optionalWait = 10 * time.Second
)

// Kind returns the source that the attribute "secrets" selects.
func Kind() volume.Kind {
	return volume.Kind{
		Name:       "secrets",
		Attributes: []string{"optional", "fileMode", "refresh"},
		ReadOnly:   true,
		New: func(policy volume.Policy) (volume.Source, error) {
			var s source
			if err := policy.Decode(&s.profiles); err != nil {
				return nil, err
			}
			return s, nil
		},
	}
}

type source struct {
	profiles map[string]profile
}

func (s source) Prepare(ctx context.Context, r volume.Request, _ volume.Workspace) (volume.Content, error) {
	name := r.Attributes["secrets"]
	profile, ok := s.profiles[name]
	if !ok || !profile.Allows(r.Pod) {
		// One answer for both, so that nobody learns the profiles of others.
		return volume.Content{}, volume.Errorf(volume.ErrDenied,
			"the policy has no secrets profile %q for service account %q in namespace %q",
			name, r.Pod.ServiceAccount, r.Pod.Namespace)
	}
	opts, err := readOptions(r)
	if err != nil {
		return volume.Content{}, err
	}

	// During a refresh, an empty volume would replace the files that the pod has.
	mayStartEmpty := opts.optional && !r.Refreshing
	if mayStartEmpty {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, optionalWait)
		defer cancel()
	}
	files, err := profile.fetch(ctx, r)
	if err != nil && mayStartEmpty {
		return volume.Content{Tree: volume.Files{}, Refresh: everyRepublish, Problem: err.Error()}, nil
	}
	if err != nil {
		return volume.Content{}, err
	}

	if opts.fileMode != 0 {
		for i, file := range files {
			// Any other bits stay, for the driver to refuse.
			files[i].Mode = file.Mode&^fs.ModePerm | opts.fileMode
		}
	}
	// There is no Revision: a provider's versions may be hashes of the secrets.
	return volume.Content{Tree: files, Refresh: opts.refresh}, nil
}

// options are all that a pod's author may choose.
type options struct {
	optional bool
	fileMode fs.FileMode // zero keeps the provider's modes
	refresh  time.Duration
}

func readOptions(r volume.Request) (options, error) {
	optional, err := r.Attributes.Bool("optional")
	if err != nil {
		return options{}, err
	}
	mode, err := r.Attributes.Mode("fileMode", uint32(fs.ModePerm))
	if err != nil {
		return options{}, err
	}
	refresh, err := r.Refresh()
	if err != nil {
		return options{}, err
	}
	return options{optional: optional, fileMode: fs.FileMode(mode), refresh: max(refresh, everyRepublish)}, nil
}

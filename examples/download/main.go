// Command download is a whole CSI driver, built on inline-csi's public packages.
// Its volumes hold one file from a web server, such as a model or a data set,
// checked against its SHA-256 and downloaded once for the node.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"slices"
	"time"

	"github.com/inline-csi/inline-csi/pkg/cli"
	"github.com/inline-csi/inline-csi/pkg/volume"
)

func main() { cli.Main("download.csi.internal", kind) }

var kind = volume.Kind{
	Name: "url", Attributes: []string{"sha256"}, ReadOnly: true,
	New: func(policy volume.Policy) (volume.Source, error) {
		var allowed rules
		err := policy.Decode(&allowed)
		return allowed, err
	},
}

type rules []rule

type rule struct {
	Pattern       volume.Pattern `yaml:"pattern"`
	volume.Access `yaml:",inline"`
}

func (allowed rules) Prepare(ctx context.Context, r volume.Request, w volume.Workspace) (volume.Content, error) {
	address, sum := r.Attributes["url"], r.Attributes["sha256"]
	u, err := url.Parse(address)
	if err != nil || address != u.Scheme+"://"+u.Host+path.Clean("/"+u.Path) || len(u.Path) < 2 || len(sum) != 64 {
		return volume.Content{}, volume.Errorf(volume.ErrInvalid, "give a file's plain url, without user, query or escapes, and its sha256")
	}
	if !slices.ContainsFunc(allowed, func(a rule) bool { return a.Allows(r.Pod) && a.Pattern.Match(address) }) {
		return volume.Content{}, volume.Errorf(volume.ErrDenied, "the policy does not allow %s in namespace %s", address, r.Pod.Namespace)
	}
	entry, err := w.Fetch(ctx, volume.Fetch{Repository: address, Digest: sum, Fill: func(ctx context.Context, s volume.Staging) error {
		return download(ctx, address, sum, s)
	}})
	return volume.Content{Tree: volume.Cached{Entry: entry}, Revision: sum}, err
}

// A redirect could lead outside the policy, and a stalled download holds up others.
var client = http.Client{Timeout: 30 * time.Minute, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

func download(ctx context.Context, address, sum string, s volume.Staging) error {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, address, nil) // the address has parsed before
	reply, err := client.Do(request)
	if err != nil {
		return volume.Errorf(volume.ErrUnavailable, "%w", err)
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK || reply.ContentLength < 0 {
		return volume.Errorf(volume.ErrNotFound, "%s is no file of a known size: %s", address, reply.Status)
	}
	if err := s.Grow(reply.ContentLength, 1); err != nil {
		return err
	}
	file, err := os.Create(path.Join(s.Dir(), path.Base(address)))
	if err != nil {
		return err
	}
	hash := sha256.New()
	_, err = io.Copy(io.MultiWriter(file, hash), reply.Body)
	if err = errors.Join(err, file.Chmod(0o644), file.Close()); err == nil && fmt.Sprintf("%x", hash.Sum(nil)) != sum {
		return volume.Errorf(volume.ErrInvalid, "%s does not have the given sha256", address)
	}
	return err
}

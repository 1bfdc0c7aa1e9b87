package image

import (
	_ "crypto/sha256" // digests need their hashes linked in
	_ "crypto/sha512"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"
	"oras.land/oras-go/v2/registry"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

const (
	dockerHub  = "docker.io"
	defaultTag = "latest"
	maxName    = 255
)

// reference is a normalised image name. It has a tag or a digest, never both.
type reference struct {
	host, repository string
	tag              string
	digest           digest.Digest
}

// name is what the policy's patterns match.
func (r reference) name() string { return r.host + "/" + r.repository }

// target is what the registry is asked for.
func (r reference) target() string { return r.tag + r.digest.String() }

func (r reference) String() string {
	if r.digest != "" {
		return r.name() + "@" + r.digest.String()
	}
	return r.name() + ":" + r.tag
}

// parseReference reads a name as Kubernetes reads a container's image.
func parseReference(text string) (reference, error) {
	invalid := func(reason string) (reference, error) {
		return reference{}, volume.Errorf(volume.ErrInvalid, "attribute image: %.400q %s", text, reason)
	}
	rest, pinned, hasDigest := strings.Cut(text, "@")
	switch {
	case strings.Contains(pinned, "/"):
		// This one is not quoted, since it may hold a password.
		return reference{}, volume.Errorf(volume.ErrInvalid, "attribute image: only a digest may follow @; credentials belong in nodePublishSecretRef")
	case strings.Contains(text, "://"):
		return invalid("must have no scheme: write registry.example.com/team/name:tag")
	}
	r := reference{host: dockerHub, tag: defaultTag}
	if first, after, ok := strings.Cut(rest, "/"); ok && looksLikeHost(first) {
		r.host, rest = normalHost(first), after
	}
	repository, tag, hasTag := strings.Cut(rest, ":")
	if r.repository = repository; r.host == dockerHub && !strings.Contains(repository, "/") {
		r.repository = "library/" + repository
	}
	parts := registry.Reference{Repository: r.repository, Reference: tag}
	switch {
	case !validHost(r.host):
		return invalid("has no valid registry host")
	case len(r.name()) > maxName || parts.ValidateRepository() != nil:
		return invalid("has no valid repository name: up to 255 lower-case letters, digits and separators")
	case hasTag && parts.ValidateReferenceAsTag() != nil:
		return invalid("has no valid tag: up to 128 letters, digits, dots, dashes and underscores")
	case hasDigest && digest.Digest(pinned).Validate() != nil:
		return invalid("has no valid digest, such as sha256: and 64 lower-case hex digits")
	case hasDigest:
		r.tag, r.digest = "", digest.Digest(pinned)
	case hasTag:
		r.tag = tag
	}
	return r, nil
}

func looksLikeHost(element string) bool {
	return strings.ContainsAny(element, ".:") || element == "localhost" || element != strings.ToLower(element)
}

func normalHost(host string) string {
	host = strings.ToLower(host)
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}

// splitHost returns an empty port where there is none.
func splitHost(hostPort string) (host, port string) {
	if host, port, err := net.SplitHostPort(hostPort); err == nil {
		return host, port
	}
	return strings.Trim(hostPort, "[]"), ""
}

// validHost admits nothing that a URL would read as more than a host and a port.
func validHost(hostPort string) bool {
	host, port := splitHost(hostPort)
	if number, err := strconv.ParseUint(port, 10, 16); port != "" && (err != nil || number == 0) {
		return false
	}
	if strings.TrimSuffix(net.JoinHostPort(host, port), ":") != hostPort {
		return false
	}
	if address, err := netip.ParseAddr(host); err == nil {
		return address.Zone() == ""
	}
	for label := range strings.SplitSeq(host, ".") {
		if label == "" || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != "" {
			return false
		}
	}
	return true
}

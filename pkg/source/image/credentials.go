package image

import (
	"encoding/base64"
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"

	"oras.land/oras-go/v2/registry/remote/auth"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

// The keys of Secrets of type kubernetes.io/dockerconfigjson and kubernetes.io/dockercfg.
const (
	configKey       = ".dockerconfigjson"
	legacyConfigKey = ".dockercfg"
)

// login is one entry of a Docker configuration.
type login struct {
	Username      volume.Secret `json:"username"`
	Password      volume.Secret `json:"password"`
	Auth          volume.Secret `json:"auth"`
	IdentityToken volume.Secret `json:"identitytoken"`
	RegistryToken volume.Secret `json:"registrytoken"`
}

// credentialFor picks the Secret's most specific entry for the image, if it has one.
func credentialFor(image reference, secret map[string]volume.Secret) (auth.Credential, error) {
	logins, err := parseLogins(secret)
	if err != nil {
		return auth.EmptyCredential, err
	}
	best, bestRank := login{}, -1
	for _, address := range slices.Sorted(maps.Keys(logins)) {
		if rank, ok := covers(address, image); ok && rank > bestRank {
			best, bestRank = logins[address], rank
		}
	}
	credential := auth.Credential{
		Username: best.Username.Reveal(), Password: best.Password.Reveal(),
		RefreshToken: best.IdentityToken.Reveal(), AccessToken: best.RegistryToken.Reveal(),
	}
	if encoded := best.Auth.Reveal(); encoded != "" {
		pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(encoded), "="))
		var ok bool
		if credential.Username, credential.Password, ok = strings.Cut(string(pair), ":"); err != nil || !ok {
			return auth.EmptyCredential, volume.Errorf(volume.ErrInvalid,
				"nodePublishSecretRef: the auth field for %s is not the base64 of user:password", image.host)
		}
	}
	return credential, nil
}

func parseLogins(secret map[string]volume.Secret) (map[string]login, error) {
	var config struct {
		Auths map[string]login `json:"auths"`
	}
	var err error
	if text, ok := secret[configKey]; ok {
		err = json.Unmarshal([]byte(text.Reveal()), &config)
	} else if text, ok := secret[legacyConfigKey]; ok {
		err = json.Unmarshal([]byte(text.Reveal()), &config.Auths)
	} else if len(secret) > 0 {
		return nil, volume.Errorf(volume.ErrInvalid,
			"nodePublishSecretRef: the Secret has no key %s: make it with kubectl create secret docker-registry", configKey)
	}
	if err != nil {
		// The parser's own words would quote the Secret.
		return nil, volume.Errorf(volume.ErrInvalid, "nodePublishSecretRef: the Secret holds no valid Docker configuration in JSON")
	}
	return config.Auths, nil
}

// covers reports whether a login's address is for the image, and how closely.
// As for kubelet, it may have a scheme, a * within a host's label, and a path.
func covers(address string, image reference) (rank int, ok bool) {
	address = strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://")
	hostPort, prefix, _ := strings.Cut(address, "/")
	prefix = "/" + strings.TrimSuffix(prefix, "/") + "/"
	if strings.HasPrefix(prefix, "/v1/") || strings.HasPrefix(prefix, "/v2/") {
		prefix = prefix[len("/v1"):]
	}
	prefix = strings.TrimLeft(prefix, "/")

	pattern, port := splitHost(normalHost(hostPort))
	host, wantPort := splitHost(image.host)
	matched, _ := path.Match(strings.ReplaceAll(pattern, ".", "/"), strings.ReplaceAll(host, ".", "/"))
	rank = len(prefix)
	if pattern == host {
		rank += maxName
	}
	return rank, matched && port == wantPort && strings.HasPrefix(image.repository+"/", prefix)
}

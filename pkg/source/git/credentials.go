package git

import (
	"encoding/base64"
	"strings"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

// tokenUser goes with a token that has no user name. Servers want one, and
// most ignore what it is.
const tokenUser = "x-access-token"

// credentials are the parts of a pod's Secret that suit the address.
type credentials struct {
	password   volume.Secret
	basicAuth  volume.Secret
	privateKey volume.Secret
	knownHosts volume.Secret
}

func readCredentials(a address, secret map[string]volume.Secret) (credentials, error) {
	// Secrets are often made from files, with their line ends.
	value := func(key string) string {
		return strings.TrimRight(strings.ReplaceAll(secret[key].Reveal(), "\r\n", "\n"), "\n")
	}
	if a.scheme == "ssh" {
		key, hosts := value("ssh-privatekey"), value("known_hosts")
		if key == "" || hosts == "" {
			return credentials{}, volume.Errorf(volume.ErrInvalid,
				"SSH needs a nodePublishSecretRef whose Secret has both ssh-privatekey and known_hosts")
		}
		return credentials{privateKey: volume.NewSecret(key + "\n"), knownHosts: volume.NewSecret(hosts + "\n")}, nil
	}
	user, password := value("username"), value("password")
	if token := value("token"); token != "" {
		password = token
	}
	if password == "" {
		return credentials{}, nil
	}
	if user == "" {
		user = tokenUser
	}
	basicAuth := base64.StdEncoding.EncodeToString([]byte(user + ":" + password))
	return credentials{password: volume.NewSecret(password), basicAuth: volume.NewSecret(basicAuth)}, nil
}

// hide removes the credentials from text that a server had a say in.
func (c credentials) hide(text string) string {
	for _, secret := range []string{c.basicAuth.Reveal(), c.password.Reveal()} {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[redacted]")
		}
	}
	return text
}

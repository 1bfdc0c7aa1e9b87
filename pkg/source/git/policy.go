package git

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

type policy struct {
	Allow []rule `yaml:"allow"`
}

type rule struct {
	Repositories  []pattern `yaml:"repositories"`
	volume.Access `yaml:",inline"`
}

func (r rule) Validate() error {
	if len(r.Repositories) == 0 {
		return errors.New(`repositories is missing: list patterns such as "https://git.example.com/ops/*"`)
	}
	return r.Access.Validate()
}

func (p policy) authorise(pod volume.Pod, a address) error {
	for _, rule := range p.Allow {
		if rule.Allows(pod) && slices.ContainsFunc(rule.Repositories, a.matches) {
			return nil
		}
	}
	fix := "ask an administrator to add it to git.allow"
	if !a.encrypted() {
		fix += ", with a pattern that starts with " + a.scheme + "://"
	}
	return volume.Errorf(volume.ErrDenied, "the policy does not allow repository %s for service account %q in namespace %q: %s",
		a.url(), pod.ServiceAccount, pod.Namespace, fix)
}

// pattern is a [volume.Pattern] for addresses, normalised as they are.
type pattern struct{ text volume.Pattern }

// UnmarshalText refuses patterns that no address could match.
func (p *pattern) UnmarshalText(raw []byte) error {
	text := strings.TrimRight(expandShortForm(string(raw)), "/")
	scheme, rest, ok := strings.Cut(text, "://")
	if !ok && strings.HasPrefix(text, "**") {
		p.text = volume.Pattern(text)
		return nil
	}
	scheme = strings.ToLower(scheme)
	if !ok || defaultPort(scheme) == "" && !strings.Contains(scheme, "*") {
		return fmt.Errorf("%q must start with https://, ssh://, http:// or git://", raw)
	}
	login, path, ok := strings.Cut(rest, "/")
	if ok {
		path = "/" + path
	} else if !strings.Contains(login, "**") {
		return fmt.Errorf("%q names no repository: write %q for all on that host", raw, text+"/**")
	}
	at := strings.LastIndex(login, "@") + 1
	user, host := login[:at], strings.ToLower(login[at:])
	if user != "" && scheme != "ssh" {
		return errors.New("only an ssh:// pattern may name a user")
	}
	p.text = volume.Pattern(scheme + "://" + user + strings.TrimSuffix(host, ":"+defaultPort(scheme)) + path)
	return nil
}

func (a address) encrypted() bool { return a.scheme == "https" || a.scheme == "ssh" }

func (a address) matches(p pattern) bool {
	if !a.encrypted() && !strings.HasPrefix(string(p.text), a.scheme+"://") {
		return false
	}
	// Left in, a user named git.example.com would pass for that host.
	if _, rest, _ := strings.Cut(string(p.text), "://"); !strings.Contains(strings.Split(rest, "/")[0], "@") {
		a.user = ""
	}
	return p.text.Match(a.url())
}

package secrets

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/url"
	"strings"
	"testing"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

func withSecret(value string) volume.Request {
	return volume.Request{Secrets: map[string]volume.Secret{"key": volume.NewSecret(value)}}
}

func TestRedact(t *testing.T) {
	padding := strings.Repeat("x", maxMessage-3)
	for _, c := range []struct{ secret, message, want string }{
		{"", "nothing to hide", "nothing to hide"},
		{"long-password", "role shop is unknown", "role shop is unknown"},
		{"pin", "bad pin, bad pin", "bad [redacted], bad [redacted]"},
		{"abab", "(ababab)", "([redacted])"},
		{"1234\n", "cannot use 1234.", "cannot use [redacted]."},
		{"header.claims.signature", "expired: header.cl...", "expired: [redacted]..."},
		{`{"id":"a","key":"MIIEvQIBADAN"}`, "cannot parse MIIEvQIBADAN as a key", "cannot parse [redacted] as a key"},
		{"long-password", padding + "long-password and more", padding + "[re..."},
		{padding + padding, "token " + padding + padding + " has expired", "token [redacted] has expired"},
		{"long-password " + padding, strings.Repeat("x", maxSearched-3) + "long-password", "[redacted]..."},
		{"pin", padding + "xxü and more", padding + "xx ..."},
		{"pin", "two\n\tlines \xff\u202e", "two lines"},
	} {
		if got := redact(c.message, withSecret(c.secret)); got != c.want {
			t.Errorf("redact(%q) with secret %q = %q, want %q", c.message, c.secret, got, c.want)
		}
	}
}

func TestRedactHidesAnySecretInEverySpelling(t *testing.T) {
	inner := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	alphabet := []rune("aZ09 \n\t\x01\"\\<&%+/=ü\u2028")
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		secret := "s"
		for range random.IntN(30) {
			secret += string(alphabet[random.IntN(len(alphabet))])
		}
		for _, spelling := range []string{
			secret,
			inner(toJSON(secret)),
			inner(fmt.Sprintf("%q", secret)),
			inner(fmt.Sprintf("%q", inner(toJSON(secret)))),
			url.QueryEscape(secret),
			base64.RawStdEncoding.EncodeToString([]byte(secret)),
		} {
			if got := redact("("+spelling+")", withSecret(secret)); got != "([redacted])" {
				t.Fatalf("secret %q, spelled %q, came out as %q", secret, spelling, got)
			}
		}
	}
}

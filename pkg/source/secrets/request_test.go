package secrets_test

import (
	"maps"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/inline-csi/inline-csi/pkg/drivertest"
	"github.com/inline-csi/inline-csi/tests/testprovider"
)

func TestProviderGetsParametersIdentityAndSecret(t *testing.T) {
	f := setUp(t, testprovider.Files(first),
		"parameters:",
		"  roleName: shop",
		"  usePodIdentity: false",
		"  tenant: 012345678901",
		"  version: 1.10",
		"  date: 2026-01-02",
		`  empty: ""`,
		"  objects: |",
		"    - objectName: password",
		`      secretPath: "secret/data/<db>"`,
	)
	v := dbVolume("fileMode", "0400", "optional", "false", "refresh", "1h")
	v.Secrets = map[string]string{"clientid": "shop", "clientsecret": "a \"quoted\"\nline"}
	wantFiles(t, f.publish(v), first)

	call := f.wantCalls(1)[0]
	want := map[string]string{
		"roleName":       "shop",
		"usePodIdentity": "false",
		"tenant":         "012345678901",
		"version":        "1.10",
		"date":           "2026-01-02",
		"empty":          "",
		"objects":        "- objectName: password\n  secretPath: \"secret/data/<db>\"\n",

		"csi.storage.k8s.io/pod.name":            v.Pod.Name,
		"csi.storage.k8s.io/pod.namespace":       v.Pod.Namespace,
		"csi.storage.k8s.io/pod.uid":             v.Pod.UID,
		"csi.storage.k8s.io/serviceAccount.name": v.Pod.ServiceAccount,
		"csi.storage.k8s.io/ephemeral":           "true",
	}
	if !maps.Equal(call.Attributes, want) {
		t.Errorf("attributes are %q, want %q", call.Attributes, want)
	}
	if !maps.Equal(call.Secrets, v.Secrets) {
		t.Errorf("secrets are %q, want %q", call.Secrets, v.Secrets)
	}
	if got := call.Raw.GetPermission(); got != "420" {
		t.Errorf("permission is %q, want 420 whatever the pod's fileMode", got)
	}
}

func TestRotationSendsNoVersionsAndAnEmptySecretIsJSON(t *testing.T) {
	f := setUp(t, testprovider.Files(first))
	f.publish(dbVolume())
	f.publish(dbVolume())
	for _, call := range f.wantCalls(2) {
		if call.Raw.GetSecrets() != "{}" || len(call.Raw.GetCurrentObjectVersion()) > 0 {
			t.Errorf("request is %v, want secrets {} and no versions", call.Raw)
		}
	}
}

func TestOnlyTheProfilesTokenIsForwarded(t *testing.T) {
	const inKubeletsFormat = `{
		"vault": {"token": "for-vault", "expirationTimestamp": "2031-02-03T04:05:06Z"},
		"azure": {"token": "for-others", "expirationTimestamp": "2031-02-03T04:05:06Z"},
		"": {"token": "for-others", "expirationTimestamp": "2031-02-03T04:05:06Z"}}`
	places := map[string]func(*drivertest.Volume){
		"volume context": func(v *drivertest.Volume) { v.Attributes[testprovider.TokensKey] = inKubeletsFormat },
		"secrets":        func(v *drivertest.Volume) { v.Secrets = map[string]string{testprovider.TokensKey: inKubeletsFormat} },
	}
	profiles := map[string]string{
		"audience: vault": `{"vault":{"token":"for-vault","expirationTimestamp":"2031-02-03T04:05:06Z"}}`,
		"# no audience":   "",
	}
	for place, put := range places {
		for line, want := range profiles {
			t.Run(place+", "+line, func(t *testing.T) {
				f := setUp(t, testprovider.Files(first), line)
				v := dbVolume()
				put(&v)
				f.publish(v)
				call := f.wantCalls(1)[0]
				if got := call.Attributes[testprovider.TokensKey]; got != want {
					t.Errorf("tokens are %s, want %s", got, want)
				}
				if strings.Contains(call.Raw.String(), "for-others") || len(call.Secrets) > 0 {
					t.Errorf("the request holds other tokens: %v", call.Raw)
				}
			})
		}
	}
}

func TestRotationForwardsRenewedCredentials(t *testing.T) {
	f := setUp(t, testprovider.Files(first), "audience: vault")
	for i, age := range []string{"old", "new"} {
		v := dbVolume()
		v.Tokens = map[string]string{"vault": age + "-token"}
		v.Secrets = map[string]string{"key": age + "-key"}
		f.publish(v)
		if call := f.wantCalls(i + 1)[i]; call.Tokens["vault"].Token != age+"-token" || call.Secrets["key"] != age+"-key" {
			t.Errorf("request is %v, want the %s credentials", call.Raw, age)
		}
	}
}

// Vault's provider would mint a token of its own, and hide the mistake.
func TestMissingTokenNamesTokenRequests(t *testing.T) {
	f := setUp(t, testprovider.Files(first), "audience: vault")
	v := dbVolume()
	v.Tokens = map[string]string{"azure": "for-azure"}
	f.refused(v, codes.Unavailable, `audience "vault"`, "tokenRequests")
	f.wantCalls(0)
}

func TestNoAttributeAddsOrOverridesAParameter(t *testing.T) {
	f := setUp(t, testprovider.Files(first), "parameters: {roleName: shop}")
	for _, name := range []string{"roleName", "vaultAddress", "objects", "provider", "providerDir", "audience", "parameters", "secretProviderClass"} {
		f.refused(dbVolume(name, "mine", "optional", "true"), codes.InvalidArgument, name)
	}
	f.wantCalls(0)

	// Kubelet passes on keys of its own prefix that it does not know.
	_, _ = f.node.Publish(t.Context(), dbVolume("csi.storage.k8s.io/roleName", "mine"))
	f.publish(dbVolume())
	for _, call := range f.provider.Calls() {
		if strings.Contains(call.Raw.GetAttributes(), "mine") {
			t.Errorf("the author's words reached the provider: %v", call.Raw)
		}
	}
}

func TestPolicyDenialsAreNeverOptional(t *testing.T) {
	f := setUp(t, testprovider.Files(first), `serviceAccounts: ["web*"]`)
	changes := map[string]func(*drivertest.Volume){
		`namespace "blog"`:        func(v *drivertest.Volume) { v.Pod.Namespace = "blog" },
		`service account "batch"`: func(v *drivertest.Volume) { v.Pod.ServiceAccount = "batch" },
		`profile "../db"`:         func(v *drivertest.Volume) { v.Attributes["secrets"] = "../db" },
	}
	for words, change := range changes {
		for _, optional := range []string{"false", "true"} {
			v := dbVolume("optional", optional)
			change(&v)
			f.refused(v, codes.PermissionDenied, words)
		}
	}
	f.policy = "{}"
	f.restartDriver()
	f.refused(dbVolume("optional", "true"), codes.PermissionDenied, "secrets")
	f.wantCalls(0)
}

func TestBadAttributesAreRefused(t *testing.T) {
	f := setUp(t, testprovider.Files(first))
	for name, values := range map[string][]string{
		"optional": {"yes", ""},
		"fileMode": {"0", "4755", "1777", "0999", "-1", "rw", ""},
		"refresh":  {"0s", "-1m", "5", "soon"},
	} {
		for _, value := range values {
			f.refused(dbVolume("optional", "true", name, value), codes.InvalidArgument, name)
		}
	}
	writable := dbVolume()
	writable.ReadOnly = false
	f.refused(writable, codes.InvalidArgument, "readOnly")
	f.wantCalls(0)
}

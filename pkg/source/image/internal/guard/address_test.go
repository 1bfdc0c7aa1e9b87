package guard

import (
	"net/netip"
	"slices"
	"testing"
)

func TestIsLocal(t *testing.T) {
	own := []netip.Addr{netip.MustParseAddr("10.1.2.3"), netip.MustParseAddr("2001:db8::3")}
	for want, addresses := range map[bool][]string{
		true: {
			"127.0.0.1", "127.9.9.9", "::1", "0.0.0.0", "::", "::ffff:127.0.0.1", "169.254.169.254", "169.254.0.1",
			"::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fe80::1", "fe80::1%eth0", "fd00:ec2::254", "100.100.100.200",
			"168.63.129.16", "224.0.0.1", "10.1.2.3", "::ffff:10.1.2.3", "2001:db8::3",
		},
		false: {"10.1.2.4", "192.168.0.1", "198.51.100.7", "2001:db8::4", "64:ff9b::c633:6407"},
	} {
		for _, address := range addresses {
			if got := isLocal(netip.MustParseAddr(address), own); got != want {
				t.Errorf("isLocal(%s) = %v", address, got)
			}
		}
	}
}

func TestOwnAddressesIncludeLoopback(t *testing.T) {
	own, err := ownAddresses()
	if err != nil || !slices.Contains(own, netip.MustParseAddr("127.0.0.1")) {
		t.Errorf("got %v, %v", own, err)
	}
}

// None of these needs a look-up, and checkName connects to nothing.
func TestHostsBehindAProxy(t *testing.T) {
	config := Config{Node: []netip.Addr{netip.MustParseAddr("198.51.100.8")}}
	for host, refused := range map[string]bool{
		"127.0.0.1": true, "fe80::1": true, "2130706433": true, "0x7f.1": true, "127.1.": true,
		"198.51.100.8": true, "198.51.100.7": false,
	} {
		if err := config.checkName(t.Context(), host, "443"); (err != nil) != refused {
			t.Errorf("%s: got %v", host, err)
		}
	}
}

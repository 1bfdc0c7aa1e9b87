package guard

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"oras.land/oras-go/v2/registry/remote/auth"
)

// ownAddresses lists the addresses of this network namespace. They can change,
// so each new connection asks again.
func ownAddresses() ([]netip.Addr, error) {
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	var own []netip.Addr
	for _, address := range assigned {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own, nil
}

// isLocal reports whether the address is the node's, is link-local, or is a
// cloud's metadata service.
func isLocal(address netip.Addr, own []netip.Addr) bool {
	address = address.Unmap().WithZone("")
	if b := address.As16(); [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b} { // NAT64
		address = netip.AddrFrom4([4]byte(b[12:]))
	}
	return address.IsMulticast() || slices.Contains(own, address) ||
		slices.ContainsFunc(auth.DefaultBlockedRealmPrefixes(), func(p netip.Prefix) bool { return p.Contains(address) })
}

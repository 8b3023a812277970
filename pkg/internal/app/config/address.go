package config

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unicode"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// parseListenAddress parses "IP", "IP:port" or ":port". Without a port, it takes
// defaultPort.
func parseListenAddress(text string, defaultPort uint16) (netip.AddrPort, bool) {
	text = strings.TrimSpace(text)
	if addr, ok := object.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(text, "["), "]")); ok {
		return netip.AddrPortFrom(addr, defaultPort), true
	}
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		return netip.AddrPort{}, false
	}
	if host == "" {
		host = "0.0.0.0"
	}
	addr, ok := object.ParseAddr(host)
	port, err := strconv.ParseUint(portText, 10, 16)
	return netip.AddrPortFrom(addr, uint16(port)), ok && err == nil && port != 0
}

// words splits lists at commas and white space.
func words(lists ...string) []string {
	return strings.FieldsFunc(strings.Join(lists, ","), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

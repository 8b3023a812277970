package translate

import (
	"fmt"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice-proxy/sluice/internal/model"
)

const wildcard = "*"

// DNSPattern picks Service ports that carry DNS.
type DNSPattern struct {
	namespace, name string
	// port is a name or a number. Empty means the usual ports.
	port string
}

// clusterDNS is the pattern that always applies.
var clusterDNS = DNSPattern{namespace: "kube-system", name: wildcard}

// ParseDNSServices reads the entries of --dns-services:
//
//	NAMESPACE/NAME       that Service's ports named dns or dns-tcp, or numbered 53
//	NAMESPACE/NAME:PORT  its port of that name or number
//	NAMESPACE/*          ports named dns or dns-tcp in that namespace
//	*                    ports named dns or dns-tcp anywhere
//	PORT                 ports of that name anywhere
func ParseDNSServices(entries []string) ([]DNSPattern, error) {
	var patterns []DNSPattern
	for _, entry := range entries {
		entry = strings.TrimSpace(entry)
		if entry == "" {
			continue
		}
		pattern, ok := parseDNSPattern(entry)
		if !ok {
			return nil, fmt.Errorf("%q is not NAMESPACE/NAME, NAMESPACE/NAME:PORT, NAMESPACE/*, * or a port's name", entry)
		}
		patterns = append(patterns, pattern)
	}
	return patterns, nil
}

func parseDNSPattern(entry string) (DNSPattern, bool) {
	service, port, hasPort := strings.Cut(entry, ":")
	namespace, name, qualified := strings.Cut(service, "/")
	switch {
	case service == wildcard:
		name = wildcard
	case !qualified:
		return DNSPattern{wildcard, wildcard, entry}, isLabel(entry)
	}
	valid := (namespace == wildcard || isLabel(namespace)) && (name == wildcard || isLabel(name)) &&
		(!hasPort || isLabel(port))
	return DNSPattern{namespace, name, port}, valid
}

func isLabel(text string) bool { return len(validation.IsDNS1123Label(text)) == 0 }

func (p DNSPattern) matches(key model.PortKey, number uint16) bool {
	if p.namespace != wildcard && p.namespace != key.Service.Namespace || p.name != wildcard && p.name != key.Service.Name {
		return false
	}
	if p.port != "" {
		return p.port == key.Name || p.port == strconv.Itoa(int(number))
	}
	return key.Name == "dns" || key.Name == "dns-tcp" || p.name != wildcard && number == 53
}

// carriesDNS reports whether the settings name the port as one that serves DNS.
func (s *Settings) carriesDNS(key model.PortKey, number uint16) bool {
	if !s.DNS || key.Protocol == model.SCTP {
		return false
	}
	for _, pattern := range s.DNSServices {
		if pattern.matches(key, number) {
			return true
		}
	}
	return clusterDNS.matches(key, number)
}

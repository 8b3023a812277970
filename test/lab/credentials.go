package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"
)

// User is one whom the lab's API server knows.
type User string

// The users.
const (
	// AdminUser may do anything.
	AdminUser User = "admin"
	// ProxyUser has the system:node-proxier role alone.
	ProxyUser User = "system:kube-proxy"
	// SluiceUser may also read Pods and NetworkPolicies.
	SluiceUser User = "sluice"
	// Node1User and Node2User are for kubelets.
	Node1User User = "system:node:node1"
	Node2User User = "system:node:node2"
)

var groups = map[User]string{
	AdminUser: "system:masters", ProxyUser: "proxies", SluiceUser: "proxies",
	Node1User: "system:nodes", Node2User: "system:nodes",
}

// KubeContext names the one context of each kubeconfig.
const KubeContext = "lab"

const kubeconfig = `apiVersion: v1
kind: Config
current-context: %[1]s
contexts: [{name: %[1]s, context: {cluster: %[1]s, user: %[1]s}}]
clusters: [{name: %[1]s, cluster: {server: %[2]q, certificate-authority: %[3]q}}]
users: [{name: %[1]s, user: {token: %[4]q}}]
`

// Kubeconfig returns the path of a user's kubeconfig.
func (a *APIServer) Kubeconfig(user User) string { return a.file(string(user) + ".kubeconfig") }

// Certificate returns the path of the server's certificate, which is its own authority.
func (a *APIServer) Certificate() string { return a.file("api.crt") }

func (a *APIServer) file(name string) string { return filepath.Join(a.dir, name) }

func (a *APIServer) write(t TB, path string, content []byte) {
	t.Helper()
	Must(t, os.WriteFile(path, content, 0o600))
}

// writeUsers returns the administrator's token.
func (a *APIServer) writeUsers(t TB) string {
	t.Helper()
	tokens := map[User]string{}
	var table []byte
	for user, group := range groups {
		tokens[user] = rand.Text()
		table = fmt.Appendf(table, "%s,%s,%[2]s,%s\n", tokens[user], user, group)
		a.write(t, a.Kubeconfig(user), fmt.Appendf(nil, kubeconfig, KubeContext, a.URL, a.Certificate(), tokens[user]))
	}
	a.write(t, a.file("tokens.csv"), table)
	return tokens[AdminUser]
}

// writeCertificate makes the one key that serves TLS and signs service-account
// tokens, and returns a pool that trusts it.
func (a *APIServer) writeCertificate(t TB) *x509.CertPool {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "lab"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 1, 0),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage:    x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		DNSNames:    []string{"kubernetes.default.svc"},
		IPAddresses: []net.IP{a.Host.IPv4.AsSlice(), ServiceNetwork.Nth(1).IPv4.AsSlice()},
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	Must(t, err)
	secret, err := x509.MarshalECPrivateKey(key)
	Must(t, err)

	encoded := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	a.write(t, a.Certificate(), encoded)
	a.write(t, a.file("api.key"), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: secret}))
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(encoded)
	return pool
}
